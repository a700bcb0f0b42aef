package server

import (
	"net/http"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) sourceRoutes() []route {
	readers := append(observers(), api.RoleNode, api.RoleWorkload) // see mayReadSources
	return []route{
		get(route{path: "/v1/sources", summary: "List the named sources, without their networks", roles: readers, query: paging()}, s.listSources),
		get(route{path: "/v1/sources/{name}", summary: "Get a named source, with its networks", roles: readers}, s.getSource),
		exchange(route{method: http.MethodPut, path: "/v1/sources/{name}", summary: "Create or replace a named source", query: withForce(), creates: true, takesLists: true}, s.putSource),
		remove(route{path: "/v1/sources/{name}", summary: "Remove a named source that no range or ban uses", query: withDryRun()}, s.removeSource),
	}
}

func withForce() []param {
	return withDryRun(param{"force", "With true: even if that shuts out all of a private range's sources."})
}

// shown keeps the keys in a URL from all but admins.
func (c *call) shown(source api.NamedSource) api.NamedSource {
	if c.caller.Role != api.RoleAdmin {
		source.URL = api.RedactURL(source.URL)
	}
	return source
}

// mayReadSources refuses a workload token, unless it is for a node's containers, whose labels are judged by the sources.
func (c *call) mayReadSources() error {
	if c.caller.Role == api.RoleWorkload && c.caller.ManagedBy != api.ManagedByDocker {
		return api.Errorf(api.CodeForbidden, "token %q has role workload, which reads named sources only with managedBy docker; use a reader token", c.caller.Name)
	}
	return nil
}

func (s *Server) listSources(c *call) (api.List[api.NamedSource], error) {
	if err := c.mayReadSources(); err != nil {
		return api.List[api.NamedSource]{}, err
	}
	list, err := listing(s, (*ledger.State).SourceList, func(source api.NamedSource) string { return source.Name })(c)
	for i, source := range list.Items {
		source.Networks = api.NetworkSet{}
		list.Items[i] = c.shown(source)
	}
	return list, err
}

func (s *Server) getSource(c *call) (api.NamedSource, error) {
	if err := c.mayReadSources(); err != nil {
		return api.NamedSource{}, err
	}
	source, err := lookUp(s, c, "source", (*ledger.State).Source)
	return c.shown(source), err
}

func (s *Server) putSource(c *call, source api.NamedSource) (api.NamedSource, error) {
	if err := c.adoptName(&source.Name); err != nil {
		return source, err
	}
	source, err := source.Normalize()
	if err != nil {
		return source, err
	}
	applied, err := s.apply(c, api.Apply{Sources: []api.NamedSource{source}})
	s.registry.View(func(state *ledger.State) { source, _ = state.Source(source.Name) })
	for _, change := range applied.Sources {
		source = *change.After
		c.createdIf(change.Before == nil)
	}
	return source.Header(), err
}

func (s *Server) removeSource(c *call, name string) error {
	existed, err := s.registry.RemoveSource(c.r.Context(), name)
	if doubt, happened := outcome(err); happened && existed {
		s.audit(c, "source removed"+doubt, "source", name)
	}
	return err
}
