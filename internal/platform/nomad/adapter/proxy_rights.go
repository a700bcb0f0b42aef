package adapter

import (
	"context"
	"fmt"
	"maps"
	"math"
	"net/http"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"
)

// trialJob is the name in a request that only asks for the caller's rights.
const trialJob = "berth-trial"

// turnedAway carries Nomad's answer to a caller who may not submit the job.
type turnedAway struct{ *reply }

func (t turnedAway) Error() string { return t.body.String() }

// checkRights returns nil if Nomad lets the caller submit the job, and else its
// answer. Nobody else may reserve a number, or learn of ranges and other jobs.
func (s *submission) checkRights() *reply {
	// Nomad checks the rights of a revert before it looks for the job, which costs it next to nothing.
	body := fmt.Sprintf(`{"JobID":%q,"JobVersion":%d}`, trialJob, math.MaxInt64)
	answer := s.ask(http.MethodPut, jobPrefix+trialJob+revertSuffix, []byte(body))
	text := answer.body.String()
	switch {
	case answer.status == http.StatusInternalServerError && strings.Contains(text, trialJob) && strings.Contains(text, "not found"):
		return nil
	case s.action == revert:
		return answer
	}
	return s.tryRegister() // a token may have the right to register without that to revert
}

// tryRegister has Nomad check the caller's rights and the job without storing
// it, by asking for a modify index that no job has. Unlike a plan, that needs
// exactly the rights of the real request. It returns nil if only the index is wrong.
func (s *submission) tryRegister() *reply {
	ctx, cancel := context.WithTimeout(s.request.Context(), berthTimeout)
	defer cancel()
	// Nomad looks at the job before the rights, and refuses some jobs until they are rewritten.
	trial := &submission{Proxy: s.Proxy, request: s.request, body: s.body}
	if preview := s.rewriter; trial.read() == nil && len(preview.Ranges) > 0 {
		preview.DryRun = true
		_, _ = preview.Rewrite(ctx, trial.job) // one that fails is tried as it is
	}
	request := trial.job.request
	maps.DeleteFunc(request, func(key string, _ any) bool {
		return strings.EqualFold(key, "EnforceIndex") || strings.EqualFold(key, "JobModifyIndex")
	})
	request["EnforceIndex"], request["JobModifyIndex"] = true, int64(math.MaxInt64)
	body, err := request.encode()
	if err != nil {
		return textReply(http.StatusBadRequest, err.Error())
	}
	answer := s.send(body)
	if strings.Contains(answer.body.String(), fmt.Sprintf("%s %d", nomadapi.RegisterEnforceIndexErrPrefix, math.MaxInt64)) {
		return nil
	}
	return answer
}
