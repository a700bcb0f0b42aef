package client

import (
	"context"
	"net/http"

	"github.com/berth/berth/api"
)

// Cluster returns the servers and their CA. If they have this tag, it first waits some seconds for a change.
func (c *Client) Cluster(ctx context.Context, tag string) (api.Cluster, error) {
	var out api.Cluster
	// A server that makes this call wait is not checked for a hang, which would cost a request a second.
	err := c.do(ctx, request{method: http.MethodGet, path: "/v1/cluster?" + params("after", tag).Encode(), out: &out, once: tag != ""})
	return out, err
}

// Redeem uses up the client's token, which is an invite, for a host's credential.
func (c *Client) Redeem(ctx context.Context, req api.HostRequest) (api.Token, error) {
	return call[api.Token](ctx, c, http.MethodPost, "/v1/hosts", req)
}

// AddServer makes the caller's host a learner among the servers, in place of any earlier one of its node.
func (c *Client) AddServer(ctx context.Context, req api.SeatRequest) (api.Seat, error) {
	return call[api.Seat](ctx, c, http.MethodPost, "/v1/servers", req)
}

// RemoveServer takes a node out of the servers, unless that would lose the quorum. It stays a node.
func (c *Client) RemoveServer(ctx context.Context, name string) error {
	return c.remove(ctx, "server", name, "")
}

// RecoverCluster makes the server that gets the call the only one, after the quorum is lost for good.
func (c *Client) RecoverCluster(ctx context.Context) error {
	return c.do(ctx, request{method: http.MethodPost, path: "/v1/cluster/recover", once: true})
}

// ReplaceCA gives the cluster a new CA, and returns how many it has had.
func (c *Client) ReplaceCA(ctx context.Context) (serial int, err error) {
	err = c.do(ctx, request{method: http.MethodPost, path: "/v1/cluster/ca", out: &serial, once: true})
	return serial, err
}
