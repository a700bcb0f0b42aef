package server

import (
	"cmp"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/explain"
	"github.com/berth/berth/internal/control/ledger"
)

func (s *Server) statusRoutes() []route {
	waitQuery := []param{
		{"claim", "Until this claim is enforced."}, {"service", "For the nodes that have a claim of this service."}, {"port", "Until this one of its ports is, by name."}, {"node", "For this node only."}, {"ranges", "For these ranges, separated by commas, on the nodes that have them."},
		{"for", "The longest to wait, up to 10s. Without it the answer comes at once."}, {"untilSettled", "With true, do not wait for a node on which somebody has to act."},
		{"cloud", "With true, also until the clouds' firewalls have the ranges."}, {"grant", "Also until the clouds' firewalls have this grant, or have lost it if it is gone."},
	}
	explainQuery := []param{
		{"node", "A node's name or address."}, {"port", "The number that is called."}, {"protocol", "tcp, the default, or udp."},
		{"from", "The caller's IP address."}, {"to", "The address that is called, if not the node's registered one."},
		{"interface", "The node's interface on which the packet arrives."},
	}
	return []route{
		get(route{path: "/v1/wait", summary: "Wait until agents have every earlier change in the kernel", roles: andAccess(everyone()), query: waitQuery}, s.wait),
		// A workload token would learn of others' claims.
		get(route{path: "/v1/explain", summary: "Tell who holds a port, and whether a source gets in and why", roles: append(observers(), api.RoleNode, api.RoleAccess), query: explainQuery}, s.explain),
	}
}

func (s *Server) wait(c *call) (waited api.Waited, err error) {
	w := api.Wait{Claim: c.param("claim"), Service: c.param("service"), Port: c.param("port"), Node: c.param("node"), Grant: c.param("grant")}
	if ranges := c.param("ranges"); ranges != "" {
		w.Ranges = strings.Split(ranges, ",")
	}
	if err := w.For.UnmarshalText([]byte(cmp.Or(c.param("for"), "0s"))); err != nil || w.For < 0 || w.For > api.MaxWaitStep {
		return waited, api.Errorf(api.CodeInvalid, "for=%.40s is not a duration such as 5s, of at most %s; ask again for longer", c.param("for"), api.MaxWaitStep).At("for")
	}
	if w.UntilSettled, err = c.flag("untilSettled", false); err == nil {
		w.Cloud, err = c.flag("cloud", false)
	}
	switch {
	case err != nil:
	case w.Service != "" && (w.Claim != "" || w.Node != "" || len(w.Ranges) > 0):
		err = api.Errorf(api.CodeInvalid, "a service has its own claims, nodes and ranges; leave them out").At("service")
	case w.Service != "" && !c.caller.AllowsService(w.Service):
		err = api.Errorf(api.CodeForbidden, "token %q is limited to the services %v", c.caller.Name, c.caller.Services).At("service")
	case w.Claim != "" && (w.Node != "" || len(w.Ranges) > 0):
		err = api.Errorf(api.CodeInvalid, "a claim has its own node and ranges; leave them out").At("claim")
	case w.Claim+w.Service == "" && w.Port != "":
		err = api.Errorf(api.CodeInvalid, "port names a port of a claim; give the claim or its service too").At("port")
	case w.Claim != "":
		_, err = s.claimFor(c, w.Claim)
	case w.Node != "":
		err = c.mayUseNode(w.Node)
	}
	if err != nil {
		return waited, err
	}
	return s.registry.Wait(c.r.Context(), c.caller, w)
}

// port reads a query parameter that is a port number. An absent one is zero.
func (c *call) port(name string) (api.HostPort, error) {
	if !c.r.URL.Query().Has(name) {
		return 0, nil
	}
	number, err := strconv.Atoi(c.param(name))
	if err != nil || number < 1 || number > api.MaxPort {
		return 0, api.Errorf(api.CodeInvalid, "%s=%.40s is not a number from 1 to %d", name, c.param(name), api.MaxPort).At(name)
	}
	return api.HostPort(number), nil
}

func (c *call) question() (q api.Question, err error) {
	invalid := func(name, want string) error {
		return api.Errorf(api.CodeInvalid, "%s=%.60s is not %s", name, c.param(name), want).At(name)
	}
	q.Node, q.Interface = c.param("node"), c.param("interface")
	if q.Node == "" {
		return q, invalid("node", "a node's name or address")
	}
	q.Port, err = c.port("port")
	if err != nil || q.Port == 0 {
		return q, invalid("port", "a number from 1 to 65535")
	}
	q.Protocol, err = api.ParseProtocol(c.param("protocol"))
	if err != nil || q.Protocol == api.TCPUDP {
		return q, invalid("protocol", "tcp or udp")
	}
	q.From, err = netip.ParseAddr(c.param("from"))
	if err != nil {
		return q, invalid("from", "an IP address")
	}
	if c.param("to") != "" {
		q.To, err = netip.ParseAddr(c.param("to"))
		if err != nil || q.To.Unmap().Is4() != q.From.Unmap().Is4() {
			return q, invalid("to", "an IP address of the same family as from")
		}
	}
	return q, nil
}

func (s *Server) explain(c *call) (api.Explanation, error) {
	q, err := c.question()
	if err != nil {
		return api.Explanation{}, err
	}
	var facts explain.Facts
	var unknown error
	var concerned api.ClaimFilter
	err = s.registry.Read(c.r.Context(), func(state *ledger.State) {
		var found bool
		facts.Ranges, facts.Sources = state.Ranges(), state.Sources()
		facts.Node, found = state.Node(q.Node)
		if !found {
			facts.Node, unknown = explain.FindNode(state.Nodes(), q.Node)
		}
		// Only a port's holders have a say, unless the packet is for a target, where any claim may have that number.
		concerned.Node = facts.Node.Name
		if !state.LeadsTo(facts.Node.Name, cmp.Or(q.To, facts.Node.Address)) {
			concerned.Port = q.Port
		}
		if unknown == nil {
			facts.Grants, facts.Bans = state.Grants("", facts.Node.Name, time.Now()), state.BansAround(q.From, time.Now())
			for _, a := range state.Clouds(facts.Node, time.Now()) {
				facts.Clouds = append(facts.Clouds, s.cloudOf(a))
			}
		}
	})
	if err = cmp.Or(err, unknown, c.mayUseNode(facts.Node.Name)); err != nil {
		return api.Explanation{}, err
	}
	claims, err := s.registry.Claims(c.r.Context(), c.caller, concerned, "", 0)
	facts.Claims = claims.Items
	facts.Enforcement = func(ranges ...string) api.Enforcement { return s.registry.Enforcement(facts.Node.Name, ranges...) }
	e := facts.For(q.From).Explain(q)
	hidden := func(h api.Holder) bool {
		return slices.ContainsFunc(claims.Items, func(claim api.Claim) bool { return claim.Name == h.Claim && !c.maySee(claim) })
	}
	if c.caller.Role == api.RoleAccess && (len(e.Holders) == 0 || slices.ContainsFunc(e.Holders, hidden)) {
		return api.Explanation{}, api.Errorf(api.CodeForbidden, "token %q may ask only about the ports of the claims that it sees; list them with: berth claims", c.caller.Name)
	}
	return e, err
}

func (s *Server) cloudOf(a api.Adapter) explain.Cloud {
	return explain.Cloud{Adapter: a, Lag: func(grant, rangeName string) (why string) {
		s.registry.View(func(state *ledger.State) { why, _ = state.CloudLag(a, state.AskClouds(grant, []string{rangeName})) })
		return why
	}}
}
