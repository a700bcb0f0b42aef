package client

import (
	"context"
	"net/http"
	"slices"

	"github.com/berth/berth/api"
)

// Sources lists the named sources, without their networks.
func (c *Client) Sources(ctx context.Context) ([]api.NamedSource, error) {
	return list[api.NamedSource](ctx, c, "/v1/sources", params())
}

// Source gets a named source, with its networks.
func (c *Client) Source(ctx context.Context, name string) (api.NamedSource, error) {
	return named[api.NamedSource](ctx, c, http.MethodGet, "source", name, "", nil)
}

// SourcesNamed gets those of the named sources that are defined, with their networks.
func (c *Client) SourcesNamed(ctx context.Context, names []string) (api.NamedSources, error) {
	all := api.NamedSources{}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		switch s, err := c.Source(ctx, name); {
		case err == nil:
			all[name] = s
		case api.CodeOf(err) != api.CodeNotFound:
			return nil, err
		}
	}
	return all, nil
}

// PutSource creates or replaces a named source. The reply has no networks.
func (c *Client) PutSource(ctx context.Context, s api.NamedSource) (api.NamedSource, error) {
	return named[api.NamedSource](ctx, c, http.MethodPut, "source", s.Name, "", s)
}

// RemoveSource removes a named source that no range or ban uses. One that is absent is no error.
func (c *Client) RemoveSource(ctx context.Context, name string) error {
	return c.remove(ctx, "source", name, "")
}
