package client

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"strconv"

	"github.com/berth/berth/api"
)

type asAgentKey struct{}

// AsAgent marks the calls that are made with the context as those of an agent.
// They give [api.ProtocolVersion], and pass over servers whose protocol is older.
func AsAgent(ctx context.Context) context.Context { return context.WithValue(ctx, asAgentKey{}, true) }

// roundTripAsAgent sends a request with the number of this protocol, and checks the server's.
func (c *Client) roundTripAsAgent(server string, req *http.Request) (*http.Response, error) {
	req.Header.Set(api.ProtocolHeader, strconv.Itoa(api.ProtocolVersion))
	resp, err := c.route.Load().transport.RoundTrip(req)
	if err != nil || resp.StatusCode >= http.StatusInternalServerError { // that may be a proxy's
		return resp, err
	}
	if theirs, _ := strconv.Atoi(cmp.Or(resp.Header.Get(api.ProtocolHeader), "1")); theirs < api.ProtocolVersion {
		_ = resp.Body.Close()
		return nil, &failure{err: fmt.Errorf("%s speaks protocol %d, and this agent needs %d; upgrade the servers before the agents", server, theirs, api.ProtocolVersion)}
	}
	return resp, nil
}

// Heartbeat reports that a node's agent is alive. For a node that is not
// registered it fails with api.CodeNodeUnknown.
func (c *Client) Heartbeat(ctx context.Context, node string, h api.Heartbeat) (api.HeartbeatReply, error) {
	return named[api.HeartbeatReply](ctx, c, http.MethodPost, "node", node, "/heartbeat", h)
}

// Join registers a node and makes the caller its agent. It fails with
// api.CodeExists if another agent is running as that node.
func (c *Client) Join(ctx context.Context, j api.Join) (api.JoinReply, error) {
	return named[api.JoinReply](ctx, c, http.MethodPost, "node", j.Node.Name, "/join", j)
}

// Report tells servers that have lost data what an agent holds.
func (c *Client) Report(ctx context.Context, node string, r api.Report) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodPost, "node", node, "/report", r)
}

// ReportHoldings tells the servers an adapter's claims on a node without an agent, after a restore.
func (c *Client) ReportHoldings(ctx context.Context, node string, claims []api.Claim) (api.Node, error) {
	return named[api.Node](ctx, c, http.MethodPost, "node", node, "/holdings", api.Holdings{Claims: claims})
}
