package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// request is one API call. Out receives the JSON reply; nil means that the
// reply has no content.
type request struct {
	method, path string
	in, out      any
	// once marks a call that must not be repeated if it may have been carried out.
	once bool
	// afterGivingUp sends api.GaveUpHeader.
	afterGivingUp bool
}

// do makes the call, trying the servers in turn.
func (c *Client) do(ctx context.Context, r request) error {
	r.path = markDryRun(ctx, r)
	var body []byte
	if r.in != nil {
		var err error
		body, err = json.Marshal(r.in)
		if err != nil {
			return api.Errorf(api.CodeInvalid, "cannot encode the request: %v", err)
		}
	}
	deadline := time.Now().Add(c.retryFor)
	uncertain := false
	for round := 0; ; round++ {
		var last *failure
		for _, server := range c.current().servers.order() {
			gaveUp := c.gaveUp.Load()
			r.afterGivingUp = gaveUp != c.told.Load()
			err := c.attempt(ctx, server, c.patience(ctx, round), r, body)
			f, retry := errors.AsType[*failure](err)
			if !retry {
				c.route.Load().servers.answered(server)
				if r.afterGivingUp {
					c.told.Store(gaveUp)
				}
				return err
			}
			last = f
			if f.uncertain {
				c.gaveUp.Add(1)
			}
			uncertain = uncertain || f.uncertain && r.method != http.MethodGet
			if !errors.Is(ctx.Err(), context.Canceled) {
				c.route.Load().servers.failed(server, f)
			}
			if ctx.Err() != nil {
				return fmt.Errorf("%w: %w", giveUp(f, uncertain), ctx.Err())
			}
			if uncertain && r.once {
				return giveUp(f, uncertain)
			}
		}
		left := time.Until(deadline)
		if left <= 0 {
			return giveUp(last, uncertain)
		}
		pause := max(backoff(round+1), wait.Jitter(last.retryAfter))
		if !wait.For(ctx, min(left, pause)) {
			return fmt.Errorf("%w: %w", giveUp(last, uncertain), ctx.Err())
		}
	}
}

func giveUp(last *failure, uncertain bool) error {
	if uncertain {
		return api.Errorf(api.CodeOutcomeUnknown, "the change may or may not have been made; repeat it to find out: %v", last.err)
	}
	return api.Errorf(api.CodeUnavailable, "%v", last.err)
}

// attempt makes the call at one server.
func (c *Client) attempt(ctx context.Context, server string, patience time.Duration, r request, body []byte) error {
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	timeout := time.AfterFunc(c.timeout, func() { leave(fmt.Errorf("no reply within the timeout of %s", c.timeout)) })
	defer timeout.Stop()
	if !r.once {
		stop := c.leaveIfHung(ctx, server, patience, patience, leave)
		defer stop()
	}
	resp, err := c.roundTrip(ctx, server, r, body)
	if err != nil {
		return transportFailure(server, err)
	}
	defer func() { _ = resp.Body.Close() }()
	return readReply(server, resp, r.out)
}

// stream returns the open body of a successful GET of this media type. It may
// call leave, which must cancel ctx.
func (c *Client) stream(ctx context.Context, leave context.CancelCauseFunc, server string, round int, path, mediaType string) (io.ReadCloser, error) {
	patience := c.patience(ctx, round)
	stop := c.leaveIfHung(ctx, server, patience, patience, leave)
	defer stop()
	resp, err := c.roundTrip(ctx, server, request{method: http.MethodGet, path: path}, nil)
	if err != nil {
		return nil, transportFailure(server, err)
	}
	got, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	if succeeded(resp.StatusCode) && got == mediaType {
		return resp.Body, nil
	}
	defer func() { _ = resp.Body.Close() }()
	if succeeded(resp.StatusCode) {
		return nil, foreignReply(server, resp.StatusCode, readStart(resp))
	}
	return nil, readRefusal(server, resp)
}

func (c *Client) roundTrip(ctx context.Context, server string, r request, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, r.method, server+r.path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	if body != nil {
		req.Header.Set("Content-Type", "application/json")
	}
	if r.afterGivingUp {
		req.Header.Set(api.GaveUpHeader, "true")
	}
	if token := c.route.Load().token; token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	if ctx.Value(asAgentKey{}) != nil {
		return c.roundTripAsAgent(server, req)
	}
	return c.route.Load().transport.RoundTrip(req)
}

// backoff returns the pause after every server has failed this many times.
func backoff(round int) time.Duration {
	return wait.Backoff(round, 25*time.Millisecond, 1600*time.Millisecond)
}
