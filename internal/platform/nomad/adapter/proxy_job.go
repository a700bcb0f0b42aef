package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
)

// action is what a request asks Nomad to do with its job.
type action int

const (
	other action = iota // the request carries no job
	register
	revert
	planJob
	validate
)

const (
	registerPath = "/v1/jobs"
	validatePath = "/v1/validate/job"
	jobPrefix    = "/v1/job/"
)

func mayCarryJob(r *http.Request) bool {
	path := r.URL.Path
	return (r.Method == http.MethodPut || r.Method == http.MethodPost) && (path == registerPath || path == validatePath || strings.HasPrefix(path, jobPrefix))
}

// actionOf tells the routes below a job apart by the job's ID, which may have
// slashes. So it needs no list of the routes, which grows with Nomad's versions.
func actionOf(path, id string) action {
	switch {
	case id == "":
		return other // Nomad refuses it
	case path == validatePath:
		return validate
	case path == jobPrefix+id+"/plan", path == jobPrefix+"/plan":
		return planJob
	case path == registerPath, path == jobPrefix, path == jobPrefix+id:
		return register
	}
	return other
}

// submission is one request to the proxy that may carry a job.
type submission struct {
	*Proxy
	request *http.Request
	body    []byte

	action   action
	job      *Job
	rewriter Rewriter
	report   Report
}

// read takes the job from the body. Like Nomad, it ignores what follows the first
// JSON value, and prefers the query's namespace to the request's, and that to the job's.
func (s *submission) read() error {
	var document object
	_ = exactDecoder(s.body).Decode(&document) // Nomad refuses what is not JSON, in its own words
	fields := asObject(document.get("Job"))
	s.job, s.action = &Job{request: document}, actionOf(s.request.URL.Path, fields.text("ID"))
	namespace := s.request.URL.Query().Get("namespace")
	if s.action == other {
		if s.request.URL.Path == jobPrefix+document.text("JobID")+revertSuffix {
			s.action, s.job.view.Namespace = revert, cmp.Or(namespace, document.text("Namespace"))
		}
		return nil
	}
	err := s.job.refresh(nomadapi.DefaultNamespace)
	s.job.view.Namespace = cmp.Or(namespace, document.text("Namespace"), s.job.view.Namespace)
	return err
}

func (s *submission) handle() *reply {
	err := s.read()
	switch s.action {
	case other:
		return s.send(s.body)
	case revert:
		if answer := s.readVersion(); answer != nil {
			return answer
		}
	}
	if err == nil && s.job.view.concernsBerth() {
		err = s.rewrite()
	}
	if err != nil {
		return s.refuse(err)
	}
	answer := s.submit()
	s.settle(answer)
	if answer.status == http.StatusOK && len(s.report.Warnings) > 0 {
		answer.addWarnings(s.report.Warnings)
	}
	return answer
}

// stores reports whether Nomad is to run the job, and not only to look at it.
func (s *submission) stores() bool { return s.action == register || s.action == revert }

// rewrite checks that the job could be reached, and gives it its ports.
func (s *submission) rewrite() error {
	// The caller's leaving must not cut a reservation off between its making and its record in the report.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(s.request.Context()), berthTimeout)
	defer cancel()
	s.job.view.Region = cmp.Or(s.request.URL.Query().Get("region"), s.job.view.Region)
	gate := Gate{Berth: s.Berth, Cluster: s.Cluster, Region: s.Nomad.Region}
	trouble := make(chan error, 1)
	go func() { trouble <- gate.trouble(ctx, &s.job.view) }()
	ranges, outage := s.ranges(ctx)
	cause := cmp.Or(<-trouble, outage)
	if ranges == nil {
		return unreachable{fmt.Errorf("the proxy has not yet had Berth's ranges, so it cannot tell whether this job could be reached; try again once this is mended: %w", cause)}
	}
	warnings, err := gate.judge(ctx, &s.job.view, ranges, cause)
	if err != nil {
		return err
	}
	// The gate may have used up the time.
	ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), berthTimeout)
	defer cancel()
	s.rewriter = Rewriter{Berth: s.Berth, Ranges: ranges, Cluster: s.Cluster, DryRun: !s.stores(), Submits: true, authorize: func() error {
		if answer := s.checkRights(); answer != nil {
			return turnedAway{answer}
		}
		return nil
	}}
	s.report, err = s.rewriter.Rewrite(ctx, s.job)
	s.report.Warnings = append(s.report.Warnings, warnings...)
	return err
}

// submit sends Nomad the caller's request, with the rewritten job if that differs.
func (s *submission) submit() *reply {
	if len(s.report.Changes) == 0 {
		return s.send(s.body)
	}
	body, err := s.job.request.encode()
	switch {
	case err != nil:
		return textReply(http.StatusBadRequest, "berth: "+err.Error())
	case s.action == revert: // Nomad would run the version as it has stored it
		return s.ask(http.MethodPut, registerPath, body)
	}
	return s.send(body)
}

// settle takes the reservations back if Nomad has refused the job. If its answer
// is lost they stay, and sync frees them unless Nomad has the job.
func (s *submission) settle(answer *reply) {
	switch {
	case answer.status == http.StatusOK && s.stores() && len(s.report.Changes) > 0:
		s.Log.Info("rewrote a job", "job", s.job.ID(), "namespace", s.job.view.Namespace, "changes", strings.Join(s.report.Changes, "; "))
	case answer.status != http.StatusOK && !isGatewayError(answer.status):
		if err := s.rewriter.Undo(s.request.Context(), s.report); err != nil {
			s.Log.Warn("the job's reservations are not up to date", "job", s.job.ID(), "namespace", s.job.view.Namespace, "error", err)
		}
	}
}

// refuse tells the caller why Berth cannot honour the job. That names ranges
// and other jobs, so a caller whom Nomad would turn away gets Nomad's answer.
func (s *submission) refuse(cause error) *reply {
	if away, ok := errors.AsType[turnedAway](cause); ok {
		return away.reply
	}
	if s.stores() {
		if answer := s.checkRights(); answer != nil {
			return answer
		}
	} else if answer := s.send(s.body); answer.status == http.StatusForbidden || answer.status == http.StatusUnauthorized || isGatewayError(answer.status) {
		return answer
	}
	message := "berth: " + cause.Error()
	s.Log.Info("refused a job", "job", s.job.ID(), "namespace", s.job.view.Namespace, "cause", cause)
	_, isOutage := errors.AsType[unreachable](cause)
	switch {
	case s.action == validate:
		// After an HTTP error, nomad job validate would check the job by itself, and pass it.
		return jsonReply(nomadapi.JobValidateResponse{DriverConfigValidated: true, ValidationErrors: []string{message}, Error: message})
	case isOutage || api.CodeOf(cause) == api.CodeUnavailable:
		return textReply(http.StatusServiceUnavailable, message)
	}
	return textReply(http.StatusBadRequest, message)
}
