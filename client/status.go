package client

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// Wait returns once every agent concerned has confirmed that its kernel has
// all that was stored before the call, or when w.For has passed. The error is
// that of the call. [api.Waited.Err] says whether any node lags.
func (c *Client) Wait(ctx context.Context, w api.Wait) (api.Waited, error) {
	query := params("claim", w.Claim, "service", w.Service, "port", w.Port, "node", w.Node, "ranges", strings.Join(w.Ranges, ","), "grant", w.Grant)
	if w.Cloud {
		query.Set("cloud", "true")
	}
	if w.UntilSettled {
		query.Set("untilSettled", "true")
	}
	deadline := time.Now().Add(time.Duration(w.For))
	mayChange := func(n api.NodeEnforcement) bool { return !n.Settled || !w.UntilSettled }
	for {
		// Each call must be answered well within the client's timeout.
		step := max(0, min(time.Until(deadline), c.timeout/3, time.Duration(api.MaxWaitStep)))
		query.Set("for", step.String())
		waited, err := call[api.Waited](ctx, c, http.MethodGet, "/v1/wait?"+query.Encode(), nil)
		if err != nil || !slices.ContainsFunc(waited.Lagging, mayChange) || !time.Now().Before(deadline) {
			return waited, err
		}
	}
}

// Explain says who holds a port, and whether a source gets in and why.
func (c *Client) Explain(ctx context.Context, q api.Question) (api.Explanation, error) {
	query := params("node", q.Node, "port", fmt.Sprint(q.Port), "protocol", string(q.Protocol), "from", q.From.String(), "interface", q.Interface)
	if q.To.IsValid() {
		query.Set("to", q.To.String())
	}
	return call[api.Explanation](ctx, c, http.MethodGet, "/v1/explain?"+query.Encode(), nil)
}
