package client

import (
	"context"
	"net/http"

	"github.com/berth/berth/api"
)

// IssueIdentity has the mesh's CA sign a certificate for a service that the token may claim.
func (c *Client) IssueIdentity(ctx context.Context, req api.IdentityRequest) (api.Identity, error) {
	return call[api.Identity](ctx, c, http.MethodPost, "/v1/identities", req)
}
