package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/berth/berth/api"
)

// ServiceOptions say how endpoints are resolved.
type ServiceOptions struct {
	// Public gives a node's public address, where it has one.
	Public bool
	// OnlyProblems has [Client.Services] list only those with Clashes or Problems, and without their endpoints.
	OnlyProblems bool
}

func (o ServiceOptions) query() url.Values {
	if o.Public {
		return params("public", "true")
	}
	return params()
}

// Services lists the services that have any claim, with their ready endpoints.
func (c *Client) Services(ctx context.Context, opts ServiceOptions) ([]api.Service, error) {
	query := opts.query()
	if opts.OnlyProblems {
		query.Set("onlyProblems", "true")
	}
	return list[api.Service](ctx, c, "/v1/services", query)
}

// Service gets the ready endpoints of a service. One without claims has none.
func (c *Client) Service(ctx context.Context, name string, opts ServiceOptions) (api.Service, error) {
	return named[api.Service](ctx, c, http.MethodGet, "service", name, "?"+opts.query().Encode(), nil)
}
