package server

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/ports"
)

func (s *Server) rangeRoutes() []route {
	return []route{
		get(route{path: "/v1/ranges", summary: "List ranges", roles: andAccess(everyone()), query: paging()},
			listing(s, (*ledger.State).Ranges, func(r api.Range) string { return r.Name })),
		get(route{path: "/v1/ranges/{name}", summary: "Get a range", roles: andAccess(everyone())},
			func(c *call) (api.Range, error) { return lookUp(s, c, "range", (*ledger.State).Range) }),
		exchange(route{method: http.MethodPut, path: "/v1/ranges/{name}", summary: "Create or replace a range", query: withForce(), creates: true}, s.putRange),
		remove(route{path: "/v1/ranges/{name}", summary: "Remove a range that nothing uses", query: withDryRun()}, s.removeRange),
		exchange(route{method: http.MethodPost, path: "/v1/apply", summary: "Set ranges, service policies and named sources", query: withForce(), takesLists: true}, s.applyAndDescribe),
		get(route{path: "/v1/usage", summary: "Tell how full the ranges are", roles: everyone(), query: append(paging(), param{"node", "Count this node only."})}, s.usage),

		get(route{path: "/v1/reservations", summary: "List reservations", roles: append(observers(), api.RoleHost), query: paging()},
			listing(s, (*ledger.State).Reservations, func(r api.Reservation) string { return r.Name })),
		exchange(route{method: http.MethodPut, path: "/v1/reservations/{name}", summary: "Keep a number on every node", roles: adapters(), creates: true}, s.reserve),
		exchange(route{method: http.MethodPost, path: "/v1/reservations", summary: "Make or repeat several reservations, all or none", roles: adapters()}, s.reserveAll),
		exchange(route{method: http.MethodPost, path: "/v1/reservations/{name}/preview", summary: "Tell which number a new reservation would get", roles: observers(),
			query: []param{{"avoid", "Numbers to count as taken, such as 21000-21002."}}}, s.previewReservation),
		remove(route{path: "/v1/reservations/{name}", summary: "Free a reservation", roles: adapters()},
			func(c *call, name string) error { return s.registry.Unreserve(c.r.Context(), c.caller, name) }),
	}
}

// listing makes the handler of a listing that the state gives whole.
func listing[T any](s *Server, all func(*ledger.State) []T, name func(T) string) func(*call) (api.List[T], error) {
	return func(c *call) (api.List[T], error) {
		var items []T
		if err := s.registry.Read(c.r.Context(), func(state *ledger.State) { items = all(state) }); err != nil {
			return api.List[T]{}, err
		}
		return page(c, items, name)
	}
}

// lookUp reads the object that the path names.
func lookUp[T any](s *Server, c *call, kind string, find func(*ledger.State, string) (T, bool)) (v T, err error) {
	found := false
	if err = s.registry.Read(c.r.Context(), func(state *ledger.State) { v, found = find(state, c.name()) }); err == nil && !found {
		err = notFound(kind, c.name())
	}
	return v, err
}

func (s *Server) putRange(c *call, r api.Range) (api.Range, error) {
	if err := c.adoptName(&r.Name); err != nil {
		return r, err
	}
	r, err := r.Normalize()
	if err != nil {
		return r, err
	}
	applied, err := s.apply(c, api.Apply{Ranges: []api.Range{r}})
	c.createdIf(slices.ContainsFunc(applied.Ranges, func(change api.Change[api.Range]) bool { return change.Before == nil }))
	return r, err
}

func (s *Server) removeRange(c *call, name string) error {
	_, err := s.apply(c, api.Apply{Remove: []string{name}})
	return err
}

// applyAndDescribe adds to the reply what the change opens and closes, and where it cannot be enforced.
func (s *Server) applyAndDescribe(c *call, a api.Apply) (api.Applied, error) {
	applied, err := s.apply(c, a)
	if err != nil || len(a.Ranges)+len(applied.Ranges)+len(applied.Sources) == 0 {
		return applied, err
	}
	a.DryRun = a.DryRun || c.dryRun
	waited, err := s.registry.Wait(c.r.Context(), c.caller, a.Concerned(applied))
	applied.Effects, applied.Warnings = append(applied.Effects, ports.Effects(applied.Ranges)...), waited.Warnings()
	if err != nil {
		applied.Warnings = append(applied.Warnings, fmt.Sprintf("cannot tell which nodes enforce this: %v", err))
	}
	return applied, nil
}

func (s *Server) apply(c *call, a api.Apply) (api.Applied, error) {
	force, err := c.flag("force", false)
	if err != nil {
		return api.Applied{}, err
	}
	a.DryRun, a.Force = a.DryRun || c.dryRun, a.Force || force
	applied, err := s.registry.Apply(c.r.Context(), a)
	if !a.DryRun {
		s.auditApplied(c, applied, err)
	}
	return applied, err
}

func (s *Server) auditApplied(c *call, applied api.Applied, err error) {
	doubt, happened := outcome(err)
	if !happened {
		return
	}
	describe := func(r *api.Range) string {
		if r == nil {
			return ""
		}
		text := fmt.Sprintf("ports=%s allow=%v open=%s managedBy=%s", r.Ports, r.Allow, r.Open, r.ManagedBy)
		if r.Protocol != "" {
			text += " protocol=" + string(r.Protocol)
		}
		if len(r.Deny)+len(r.Exempt)+len(r.Permit) > 0 {
			text += fmt.Sprintf(" deny=%v exempt=%v permit=%v", r.Deny, r.Exempt, r.Permit)
		}
		if len(r.Nodes) > 0 {
			text += fmt.Sprintf(" nodes=%v", r.Nodes)
		}
		if len(r.Namespaces) > 0 {
			text += fmt.Sprintf(" namespaces=%v", r.Namespaces)
		}
		if r.Grantable > 0 {
			text += " grantable=" + r.Grantable.String()
		}
		if r.PerSource != (api.PerSource{}) {
			text += " perSource=" + r.PerSource.String()
		}
		if r.BlockSize > 0 {
			text += fmt.Sprintf(" blockSize=%d", r.BlockSize)
		}
		if r.GuardTarget != nil {
			text += fmt.Sprint(" guardTarget=", *r.GuardTarget)
		}
		if r.Network.IsValid() {
			text += " network=" + r.Network.String()
		}
		return text
	}
	for _, change := range applied.Sources {
		source := cmp.Or(change.After, change.Before)
		s.audit(c, "source "+change.Verb()+doubt, "source", change.Name, "origin", source.Origin(), "networks", source.Status.Size)
	}
	for _, change := range applied.Ranges {
		s.audit(c, "range "+change.Verb()+doubt, "range", change.Name, "before", describe(change.Before), "after", describe(change.After))
	}
	for _, change := range applied.Settings {
		s.audit(c, "setting "+change.Verb()+doubt, "setting", change.Name, "value", *cmp.Or(change.After, new("")))
	}
	for _, moved := range applied.Bans {
		s.audit(c, "bans followed their numbers"+doubt, "range", moved.To, "formerRange", moved.From, "bans", moved.Count)
	}
	for _, change := range applied.Services {
		var allowFrom []string
		if change.After != nil {
			allowFrom = change.After.AllowFrom
		}
		s.audit(c, "service policy "+change.Verb()+doubt, "service", change.Name, "allowFrom", allowFrom)
	}
}

func (s *Server) usage(c *call) (api.List[api.Usage], error) {
	node := c.param("node")
	if err := c.mayUseNode(node); err != nil {
		return api.List[api.Usage]{}, err
	}
	known := node == ""
	list, err := listing(s, func(state *ledger.State) []api.Usage {
		if !known {
			_, known = state.Node(node)
		}
		return state.Usage(node)
	}, func(u api.Usage) string { return u.Range })(c)
	if err == nil && !known {
		err = ledger.UnknownNode(node)
	}
	s.registry.WithEnforcement(list.Items, node)
	return list, err
}

func (s *Server) reserve(c *call, r api.Reservation) (api.Reservation, error) {
	if err := c.adoptName(&r.Name); err != nil {
		return r, err
	}
	made, created, err := s.registry.Reserve(c.r.Context(), c.caller, r)
	if err != nil {
		return r, err
	}
	c.createdIf(created)
	return made[0], nil
}

func (s *Server) reserveAll(c *call, all api.Reservations) (_ api.Reservations, err error) {
	all.Items, _, err = s.registry.Reserve(c.r.Context(), c.caller, all.Items...)
	return all, err
}

func (s *Server) previewReservation(c *call, r api.Reservation) (api.Reservation, error) {
	if err := c.adoptName(&r.Name); err != nil {
		return r, err
	}
	if err := r.Validate(); err != nil {
		return r, err
	}
	var avoid api.Spans
	var refusal error
	if text := c.param("avoid"); text != "" {
		avoid, refusal = api.ParseSpans(text)
	}
	if refusal != nil {
		return r, api.Errorf(api.CodeInvalid, "avoid: %v", refusal).At("avoid")
	}
	if err := s.registry.Read(c.r.Context(), func(state *ledger.State) { r, refusal = state.PickReservation(r, avoid) }); err != nil {
		return r, err
	}
	return r, refusal
}
