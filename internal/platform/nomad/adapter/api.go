package adapter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"
)

// callTimeout is how long one call to Nomad may take.
const callTimeout = 30 * time.Second

// Cluster is a client of Nomad's API.
type Cluster struct {
	client            *nomadapi.Client
	region, namespace string
}

// Connect takes Nomad's own configuration, which [nomadapi.DefaultConfig] reads
// from the environment. It makes no call yet.
func Connect(cfg *nomadapi.Config) (*Cluster, error) {
	if _, err := parseAddress(cfg.Address); err != nil {
		return nil, err
	}
	client, err := nomadapi.NewClient(cfg)
	if err != nil {
		return nil, fmt.Errorf("setting up the connection to Nomad: %w", err)
	}
	return &Cluster{client: client, region: cfg.Region, namespace: cfg.Namespace}, nil
}

func parseAddress(address string) (*url.URL, error) {
	u, err := url.Parse(address)
	if err != nil || !slices.Contains([]string{"http", "https", "unix"}, u.Scheme) {
		return nil, errors.New("the address of Nomad must be a URL such as http://127.0.0.1:4646; check --nomad-addr and NOMAD_ADDR")
	}
	return u, nil
}

func (c *Cluster) get(ctx context.Context, path string, q nomadapi.QueryOptions, out any) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := c.client.Raw().Query(path, out, q.WithContext(ctx))
	return advise(err)
}

func (c *Cluster) put(ctx context.Context, path string, q nomadapi.WriteOptions, in, out any) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := c.client.Raw().Write(path, in, out, q.WithContext(ctx))
	return advise(err)
}

func advise(err error) error {
	if reply, ok := errors.AsType[nomadapi.UnexpectedResponseError](err); ok && reply.StatusCode() == http.StatusForbidden {
		return fmt.Errorf("%w; check NOMAD_TOKEN", err)
	}
	return err
}

// Refused reports whether an error is Nomad's own answer, so that it did not take the job.
func Refused(err error) bool {
	reply, ok := errors.AsType[nomadapi.UnexpectedResponseError](err)
	return ok && !isGatewayError(reply.StatusCode())
}

// isGatewayError reports whether a status may be a balancer's, which says nothing of what Nomad did.
func isGatewayError(status int) bool {
	return status == http.StatusBadGateway || status == http.StatusServiceUnavailable || status == http.StatusGatewayTimeout
}

// missing reports whether Nomad itself says that there is no such job or
// alloc. A proxy's 404, or the one for a token that may not look, is no evidence.
func missing(err error, kind string) bool {
	reply, ok := errors.AsType[nomadapi.UnexpectedResponseError](err)
	return ok && reply.StatusCode() == http.StatusNotFound && strings.Contains(reply.Body(), kind+" not found")
}

// allocationStub is an entry of the list of allocations.
type allocationStub struct {
	ID, Name, NodeName string
	ModifyIndex        uint64
	AllocatedResources allocated
}

// allocations lists those that have not ended, in every namespace.
func (c *Cluster) allocations(ctx context.Context, withPorts bool) (all []allocationStub, err error) {
	err = c.get(ctx, "/v1/allocations", nomadapi.QueryOptions{
		Namespace: nomadapi.AllNamespacesNamespace,
		Filter:    `ClientStatus != "complete" and ClientStatus != "failed"`,
		Params:    map[string]string{"task_states": "false", "resources": fmt.Sprint(withPorts)},
	}, &all)
	return all, err
}

// allocation returns nil for one that has ended or is gone.
func (c *Cluster) allocation(ctx context.Context, id string) (*allocation, error) {
	a := &allocation{}
	err := c.get(ctx, "/v1/allocation/"+url.PathEscape(id), nomadapi.QueryOptions{}, a)
	if missing(err, "alloc") || err == nil && a.ended() {
		return nil, nil
	}
	return a, err
}

// job returns nil for one that is purged.
func (c *Cluster) job(ctx context.Context, region string, key jobKey) (*job, error) {
	j := &job{}
	err := c.get(ctx, "/v1/job/"+url.PathEscape(key.id), nomadapi.QueryOptions{Region: region, Namespace: key.namespace}, j)
	if missing(err, "job") {
		return nil, nil
	}
	return j, err
}

type nodeStub struct {
	ID, Name, Address, Status, SchedulingEligibility string
	NodeResources                                    resources
}

func (c *Cluster) nodes(ctx context.Context) (all []nodeStub, err error) {
	err = c.get(ctx, "/v1/nodes", nomadapi.QueryOptions{Params: map[string]string{"resources": "true"}}, &all)
	return all, err
}

func (c *Cluster) regions(ctx context.Context) (all []string, err error) {
	if err = c.get(ctx, "/v1/regions", nomadapi.QueryOptions{}, &all); err == nil && len(all) == 0 {
		err = errors.New("it lists no region")
	}
	return all, err
}

// events follows the event stream until it ends. An event only prompts a pass,
// so one that is lost, late or repeated does no harm.
func (c *Cluster) events(ctx context.Context, attached, changed func()) error {
	topics := map[nomadapi.Topic][]string{nomadapi.TopicAllocation: {"*"}, nomadapi.TopicJob: {"*"}, nomadapi.TopicService: {"*"}}
	stream, err := c.client.EventStream().Stream(ctx, topics, 0, &nomadapi.QueryOptions{Namespace: nomadapi.AllNamespacesNamespace})
	if err != nil {
		return advise(err)
	}
	attached()
	for batch := range stream {
		if err = batch.Err; err == nil {
			changed()
		}
	}
	return err
}

// Submission is Nomad's answer to a job.
type Submission struct {
	// EvalID is empty for a job that does not run at once.
	EvalID   string
	Warnings string
}

// Submit registers the job. As with Nomad's own program, a namespace or region
// in the job beats the configured one.
func (c *Cluster) Submit(ctx context.Context, j *Job, checkIndex *uint64) (s Submission, err error) {
	request := maps.Clone(j.request)
	if checkIndex != nil {
		request.set("EnforceIndex", true)
		request.set("JobModifyIndex", *checkIndex)
	}
	err = c.put(ctx, "/v1/jobs", nomadapi.WriteOptions{Region: j.view.Region, Namespace: j.view.Namespace}, request, &s)
	return s, err
}

// Unplaced waits for the scheduler, and says which groups it could not place, and why.
func (c *Cluster) Unplaced(ctx context.Context, j *Job, s Submission) ([]string, error) {
	q := nomadapi.QueryOptions{Region: j.view.Region, Namespace: j.view.Namespace}
	var eval nomadapi.Evaluation
	for eval.Status == "" || eval.Status == nomadapi.EvalStatusPending {
		q.WaitIndex, q.WaitTime = eval.ModifyIndex, callTimeout/2
		if err := c.get(ctx, "/v1/evaluation/"+url.PathEscape(s.EvalID), q, &eval); err != nil {
			return nil, err
		}
	}
	if eval.Status == nomadapi.EvalStatusFailed {
		return nil, errors.New(eval.StatusDescription)
	}
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(eval.FailedTGAllocs)) {
		m := eval.FailedTGAllocs[name]
		reasons := slices.Concat(slices.Sorted(maps.Keys(m.DimensionExhausted)), slices.Sorted(maps.Keys(m.ConstraintFiltered)))
		if len(reasons) == 0 {
			reasons = []string{"no node is eligible"}
		}
		lines = append(lines, fmt.Sprintf("group %q: %d not placed: %s", name, m.CoalescedFailures+1, strings.Join(reasons, "; ")))
	}
	return lines, nil
}

func (c *Cluster) parse(ctx context.Context, hcl, variables string) (parsed json.RawMessage, err error) {
	err = c.put(ctx, "/v1/jobs/parse", nomadapi.WriteOptions{}, nomadapi.JobsParseRequest{JobHCL: hcl, Variables: variables}, &parsed)
	return parsed, err
}
