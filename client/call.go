package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wire"
)

// request is one API call. Out, unless nil, receives the JSON reply.
type request struct {
	method, path string
	in, out      any
	// once marks a call that must not be repeated if it may have been carried out.
	once bool
}

// failure is an attempt that another server, or a later try, may do better.
type failure struct {
	err        error
	uncertain  bool // the server may have carried out the request
	retryAfter time.Duration
}

func (f *failure) Error() string { return f.err.Error() }
func (f *failure) Unwrap() error { return f.err }

// do makes the call, trying the servers in turn, and returns the reply's status.
func (c *Client) do(ctx context.Context, r request) (int, error) {
	var body []byte
	if r.in != nil {
		var err error
		if body, err = wire.Marshal(r.in); err != nil {
			return 0, api.Errorf(api.CodeInvalid, "cannot encode the request: %v", err)
		}
	}
	deadline := time.Now().Add(c.retryFor)
	uncertain := false
	for attempt := 1; ; attempt++ {
		server := c.current.Load()
		status, err := c.attempt(ctx, c.servers[server], r, body)
		f, retry := errors.AsType[*failure](err)
		if !retry {
			return status, err
		}
		uncertain = uncertain || f.uncertain && r.method != http.MethodGet
		if ctx.Err() != nil {
			return 0, fmt.Errorf("%w: %w", giveUp(f, uncertain), ctx.Err())
		}
		c.passOver(server)
		if uncertain && r.once {
			return 0, giveUp(f, uncertain)
		}
		if attempt%len(c.servers) != 0 {
			continue
		}
		left := time.Until(deadline)
		if left <= 0 {
			return 0, giveUp(f, uncertain)
		}
		if err := sleep(ctx, min(left, max(backoff(attempt/len(c.servers)), jitter(f.retryAfter)))); err != nil {
			return 0, fmt.Errorf("%w: %w", giveUp(f, uncertain), err)
		}
	}
}

// passOver moves on from a server that failed, unless another call already has.
func (c *Client) passOver(server int32) {
	c.current.CompareAndSwap(server, int32((int(server)+1)%len(c.servers)))
}

func giveUp(last *failure, uncertain bool) error {
	if uncertain {
		return api.Errorf(api.CodeOutcomeUnknown, "the change may or may not have been made; repeat it to find out: %v", last.err)
	}
	return api.Errorf(api.CodeUnavailable, "%v", last.err)
}

func (c *Client) attempt(ctx context.Context, to server, r request, body []byte) (int, error) {
	answer, err := c.exchange(ctx, to, r, body)
	switch {
	case err != nil:
		return 0, transportFailure(to.url, err)
	case !succeeded(answer.status):
		return 0, refusal(to.url, answer)
	case r.out != nil && answer.status != http.StatusNoContent:
		if err := wire.Unmarshal(answer.body, r.out); err != nil {
			return 0, &failure{err: fmt.Errorf("reading the reply of %s: %w", to.url, err), uncertain: true}
		}
	}
	return answer.status, nil
}

func (c *Client) exchange(ctx context.Context, to server, r request, body []byte) (reply, error) {
	if to.direct.takes(r, body) {
		return to.direct.call(ctx, c.timeout, r, body)
	}
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	resp, err := c.roundTrip(ctx, r.method, to.url+r.path, body)
	if err != nil {
		return reply{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	return readReply(resp)
}

// stream returns the open body of a successful GET, or else an error.
func (c *Client) stream(ctx context.Context, server, path string) (io.ReadCloser, error) {
	resp, err := c.roundTrip(ctx, http.MethodGet, server+path, nil)
	if err != nil {
		return nil, transportFailure(server, err)
	}
	if succeeded(resp.StatusCode) {
		return resp.Body, nil
	}
	defer func() { _ = resp.Body.Close() }()
	answer, _ := readReply(resp) // the status says enough
	return nil, refusal(server, answer)
}

func (c *Client) roundTrip(ctx context.Context, method, url string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	return c.transport.RoundTrip(req)
}

func transportFailure(server string, err error) *failure {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return &failure{err: fmt.Errorf("cannot trust %s: %w; give the CA that signed its certificate", server, err)}
	}
	op, ok := errors.AsType[*net.OpError](err)
	return &failure{err: fmt.Errorf("cannot reach a Berth server at %s: %w", server, err), uncertain: !ok || op.Op != "dial"}
}

func refusal(server string, answer reply) error {
	problem := &api.Error{}
	if json.Unmarshal(answer.body, problem) != nil || problem.Code == "" {
		err := fmt.Errorf("%s answered %d %s, which is not Berth's way: %.200s", server, answer.status, http.StatusText(answer.status), strings.TrimSpace(string(answer.body)))
		if answer.status >= http.StatusInternalServerError {
			return &failure{err: err, uncertain: true}
		}
		return err
	}
	if answer.status != http.StatusServiceUnavailable {
		return problem
	}
	seconds, _ := strconv.Atoi(answer.retryAfter)
	return &failure{err: problem, uncertain: problem.Code == api.CodeOutcomeUnknown, retryAfter: time.Duration(seconds) * time.Second}
}

// backoff returns the pause after every server has failed this many times.
func backoff(round int) time.Duration {
	return jitter(25 * time.Millisecond << min(round, 6))
}

// jitter returns between half of d and d, so that clients do not return in step.
func jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/2+1) }

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
