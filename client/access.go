package client

import (
	"context"
	"net/http"

	"github.com/berth/berth/api"
)

// Grants lists the grants that are in force, of one claim or, for "", of all.
func (c *Client) Grants(ctx context.Context, claim string) ([]api.Grant, error) {
	return list[api.Grant](ctx, c, "/v1/grants", params("claim", claim, "limit", "10000"))
}

// PutGrant makes or replaces a grant. Its time starts anew.
func (c *Client) PutGrant(ctx context.Context, g api.Grant) (api.Grant, error) {
	return named[api.Grant](ctx, c, http.MethodPut, "grant", g.Name, "", g)
}

// RemoveGrant ends a grant. One that is absent is no error.
func (c *Client) RemoveGrant(ctx context.Context, name string) error {
	return c.remove(ctx, "grant", name, "")
}

// Bans lists the bans that are in force.
func (c *Client) Bans(ctx context.Context) ([]api.Ban, error) {
	return list[api.Ban](ctx, c, "/v1/bans", params())
}

// PutBan makes or replaces a ban. Its time starts anew.
func (c *Client) PutBan(ctx context.Context, b api.Ban) (api.Ban, error) {
	return named[api.Ban](ctx, c, http.MethodPut, "ban", b.Name, "", b)
}

// ForcePutBan is [Client.PutBan] for a ban that is meant to shut out all of a private range's sources.
func (c *Client) ForcePutBan(ctx context.Context, b api.Ban) (api.Ban, error) {
	return named[api.Ban](ctx, c, http.MethodPut, "ban", b.Name, "?force=true", b)
}

// RemoveBan ends a ban. One that is absent is no error.
func (c *Client) RemoveBan(ctx context.Context, name string) error {
	return c.remove(ctx, "ban", name, "")
}
