package registry

import (
	"context"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
)

// scanStep is how many claims are looked at under one hold of the lock, so
// that a search through a million never stalls the mirror.
const scanStep = 500

// maxPageWeight ends a page of large claims early, at about 16 MiB.
const maxPageWeight = 16 << 10

// Claims returns a page of the claims that match the filter. A workload token
// gets only its own.
func (r *Registry) Claims(ctx context.Context, caller api.Token, f api.ClaimFilter, after string, limit int) (api.List[api.Claim], error) {
	if err := r.Sync(ctx); err != nil {
		return api.List[api.Claim]{}, err
	}
	claims, next := r.scan(f, after, limit, &caller)
	r.WithStatus(claims)
	return api.List[api.Claim]{Items: claims, Next: next}, nil
}

// ownerFilter returns the one owner whose claims a token may read, or "" for all.
func ownerFilter(caller api.Token) string {
	if caller.Role == api.RoleWorkload {
		return caller.Name
	}
	return ""
}

// scan lists claims from the mirror as it is. A limit of zero means all, and
// so does a nil caller.
func (r *Registry) scan(f api.ClaimFilter, after string, limit int, caller *api.Token) (claims []api.Claim, next string) {
	cursor := r.cursor(f, after, limit > 0)
	if caller != nil && caller.ManagedBy == "" { // see [api.Token.Keeps]
		cursor.OwnedBy(ownerFilter(*caller))
	}
	claims = []api.Claim{}
	total := 0
	for more := true; more; {
		var step []api.Claim
		r.View(func(*ledger.State) { step, more = cursor.Next(scanStep, f) })
		for _, c := range step {
			if limit > 0 && (len(claims) == limit || total >= maxPageWeight) {
				return claims, claims[len(claims)-1].Name
			}
			claims = append(claims, c)
			total += claimWeight(c)
		}
	}
	return claims, ""
}

// maxSorted is the most claims that are sorted for one page. Each page sorts
// them anew, so for more it costs less to walk all claims, which are in order.
const maxSorted = 10000

func (r *Registry) cursor(f api.ClaimFilter, after string, paged bool) (cursor *ledger.Cursor) {
	most := 0
	if paged {
		most = maxSorted
	}
	if r.View(func(s *ledger.State) { cursor = s.IndexedClaims(f, after, most) }); cursor != nil {
		return cursor
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state.FreezeClaims(after)
}

// ServiceNames returns, in order, the services that have any claim.
func (r *Registry) ServiceNames() (names []string) {
	r.View(func(s *ledger.State) { names = s.ServiceNames() })
	return names
}

// Service returns a service's claims in order of name, and their nodes.
func (r *Registry) Service(name string) ([]api.Claim, map[string]api.Node) {
	nodes := map[string]api.Node{}
	if name == "" {
		return nil, nodes
	}
	claims, _ := r.scan(api.ClaimFilter{Service: name}, "", 0, nil)
	r.View(func(s *ledger.State) {
		for _, c := range claims {
			if n, ok := s.Node(c.Node); ok {
				nodes[c.Node] = n
			}
		}
	})
	return claims, nodes
}

// Policy returns the policy of a service.
func (r *Registry) Policy(service string) (p api.ServicePolicy, ok bool) {
	r.View(func(s *ledger.State) { p, ok = s.Policy(service) })
	return p, ok
}

type changeHook struct {
	call func(services []string, all bool)
}

// OnChange has hook called after each commit that bears on any service, with
// their names; all means that anything may have changed. It is called from the
// mirror's goroutine, before the change is answered, so it must not block.
func (r *Registry) OnChange(hook func(services []string, all bool)) (cancel func()) {
	h := &changeHook{hook}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.hooks[h] = struct{}{}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.hooks, h)
	}
}

func (r *Registry) currentHooks() (hooks []*changeHook) {
	for h := range r.hooks {
		hooks = append(hooks, h)
	}
	return hooks
}
