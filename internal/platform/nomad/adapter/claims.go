package adapter

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
)

// forwardedSuffix ends the name of a claim whose numbers Berth chooses.
const forwardedSuffix = ".forwarded"

// claimedPort is a port of an allocation, as a claim has it.
type claimedPort struct {
	api.Port
	// task is set for a port in a task's resources.
	task, label string
	// sidecarOf is the index of the service whose sidecar has the port, or -1.
	sidecarOf int
	// holder names the claim that has the port. It is empty until one does.
	holder string
	// mapping is the host port as Nomad gave it.
	mapping nomadapi.PortMapping
	// target is the address of a port that has no host port.
	target netip.Addr
	// closed is set if its host port is left unclaimed.
	closed bool
}

// leaveUnclaimed takes the host port out of the claim, and so out of discovery.
func (p *claimedPort) leaveUnclaimed() {
	p.Port, p.closed = api.Port{Name: p.Name, Protocol: p.Protocol, Policy: api.PolicyNone, TargetPort: p.Target()}, true
}

// shut also has the node's agent close the host port to other hosts, where no range would.
func (p *claimedPort) shut() {
	number := p.HostPort
	p.leaveUnclaimed()
	p.TwinPort = number
}

func (p *claimedPort) forwarded() bool { return p.Policy == api.PolicyDynamic }

// wantedClaim is a claim that an allocation should have.
type wantedClaim struct {
	api.Claim
	// sharesPortOf, if set, names the claim whose forwarded port is this one's first.
	sharesPortOf string
}

// claimer works out the claims of one allocation. Each service gets one for the
// numbers that Nomad chose, and one for those that Berth forwards.
type claimer struct {
	*allocation
	group group
	node  api.Node
	// labels are those that all its claims have.
	labels   api.Labels
	scope    nomad.Scope
	ports    []*claimedPort
	problems []string
	// registered holds what the catalogs have of its services, by their position.
	registered map[int]registration
	// followsChecks is set if a catalog can be asked for the checks of one of them.
	followsChecks bool
}

// groupService is a service of the group or of one of its tasks.
type groupService struct {
	service
	task     task
	index    int // among the group's services, or -1
	position int // among those and the tasks' services
}

func newClaimer(a *allocation, node api.Node, labels api.Labels) *claimer {
	c := &claimer{allocation: a, node: node, labels: labels, registered: map[int]registration{}}
	if i := slices.IndexFunc(a.Job.TaskGroups, func(g group) bool { return g.Name == a.TaskGroup }); i >= 0 {
		c.group = a.Job.TaskGroups[i]
	}
	c.scope = a.Job.scope(c.group)
	c.scope.More = map[string]string{
		"NOMAD_NAMESPACE": a.Job.Namespace, "NOMAD_REGION": a.Job.Region, "NOMAD_JOB_PARENT_ID": a.Job.ParentID,
		"NOMAD_ALLOC_ID": a.ID, "NOMAD_SHORT_ALLOC_ID": fmt.Sprintf("%.8s", a.ID), "NOMAD_ALLOC_NAME": a.Name,
		"NOMAD_ALLOC_INDEX": strings.TrimSuffix(a.Name[strings.LastIndex(a.Name, "[")+1:], "]"),
		"node.unique.name":  a.NodeName, "node.unique.id": a.NodeID,
	}
	return c
}

func (c *claimer) addProblem(format string, args ...any) {
	c.problems = append(c.problems, fmt.Sprintf(format, args...))
}

func (c *claimer) problemLabel() string {
	return fmt.Sprintf("%.1000s", strings.Join(c.problems, "; "))
}

// claims returns the allocation's claims. Have are those that it has now.
func (c *claimer) claims(ranges []api.Range, have map[string]api.Claim) []wantedClaim {
	c.addGroupPorts(ranges, have)
	c.addTaskPorts()
	services := c.groupServices()
	offers, unpublished := c.assignPorts(services)
	var all []wantedClaim
	seen := map[string]int{}
	for i, o := range services {
		service := c.serviceName(o)
		name := nomad.NamePrefix + nomad.Shorten(service, 150) + "." + c.ID
		seen[service]++
		if seen[service] > 1 {
			name += "." + strconv.Itoa(seen[service])
		}
		old := slices.DeleteFunc([]api.Claim{have[name], have[name+forwardedSuffix]}, func(c api.Claim) bool { return c.Name == "" })
		ready, checks := c.readiness(o, old)
		for _, w := range c.claimsOf(o, api.Claim{Name: name, Node: c.node.Name, Service: service}, offers[i], ready) {
			if checks != "" {
				w.Labels[checksLabel] = string(checks)
			}
			all = append(all, w)
		}
	}
	all = append(all, c.claimsOf(groupService{}, api.Claim{Name: nomad.NamePrefix + c.ID, Node: c.node.Name}, offer{ports: unpublished}, false)...)
	for _, w := range all {
		if len(c.problems) > 0 {
			w.Labels[nomad.ProblemLabel] = c.problemLabel()
		}
	}
	return all
}

// offer is the ports of a service. Own is the one that it names, or nil.
type offer struct {
	own   *claimedPort
	ports []*claimedPort
	// offHost is set if the service is not registered at a host port.
	offHost bool
}

// assignPorts gives each service its own port and its sidecar's. The ports that
// no service names go with the first. A host port whose service is registered
// elsewhere must still be claimed, but nobody should be sent there.
func (c *claimer) assignPorts(services []groupService) (offers []offer, unpublished []*claimedPort) {
	offers = make([]offer, len(services))
	assigned, bypassed := map[*claimedPort]bool{}, map[*claimedPort]bool{}
	for i, o := range services {
		own, isOffHost := c.offHost(o)
		if isOffHost {
			bypassed[c.labelled(o, c.expand(o, o.PortLabel))] = true
		} else {
			own = c.servicePort(o)
		}
		offers[i] = offer{own, c.portsOf(o, own), isOffHost}
		for _, p := range offers[i].ports {
			assigned[p] = true
		}
	}
	for _, p := range c.ports {
		switch {
		case assigned[p]:
		case bypassed[p]:
			unpublished = append(unpublished, p)
		default:
			offers[0].ports = append(offers[0].ports, p)
		}
	}
	return offers, unpublished
}

func (c *claimer) addGroupPorts(ranges []api.Range, have map[string]api.Claim) {
	plan := c.Job.planGroup(c.group, ranges)
	for _, err := range plan.Errors() {
		c.addProblem("%v", err)
	}
	for _, p := range plan.Ports() {
		if what := p.Deviation(); what != "" {
			c.addProblem("%s, because the job was not submitted through Berth, or the ranges have changed; submit it through `berth nomad proxy`, or with `berth nomad run`", what)
		}
		label := p.Have.Label
		if p.Sidecar != nil && p.Sidecar.Number != 0 {
			label = p.Sidecar.Ref
		}
		i := slices.IndexFunc(c.AllocatedResources.Shared.Ports, func(m nomadapi.PortMapping) bool { return m.Label == label })
		switch {
		case i < 0 || nomad.IsSpare(p.Have.Label):
		case p.Err != nil && p.HasOptions && !isOpenIn(have, p.Have.Label, c.AllocatedResources.Shared.Ports[i].Value):
			c.addRefusedPort(p.Have.Label, c.AllocatedResources.Shared.Ports[i], ranges)
		default:
			c.addPort(p, c.AllocatedResources.Shared.Ports[i])
		}
	}
}

// isOpenIn reports whether a port is claimed in a range already. It stays so when
// that range gets another name than the one that its job asks for.
func isOpenIn(claims map[string]api.Claim, label string, number int) bool {
	for _, c := range claims {
		if p, ok := c.Port(nomad.PortName(label)); ok && c.Observed() && int(p.HostPort) == number && p.Range != "" {
			return true
		}
	}
	return false
}

// addRefusedPort adds one that could not have the range that it asks for. It
// stays closed. Only on a node without a firewall is it claimed, so that its status is known.
func (c *claimer) addRefusedPort(label string, m nomadapi.PortMapping, ranges []api.Range) {
	out := c.observe("", label, m)
	i := slices.IndexFunc(ranges, func(r api.Range) bool {
		atItsAddress := !r.Network.IsValid() || r.Network.Contains(cmp.Or(out.HostAddress, c.node.Address))
		return r.Ports.Contains(out.HostPort) && r.AppliesTo(c.node.Labels) && atItsAddress && r.Protocol == "" && r.Open != api.OpenAlways
	})
	switch {
	case i >= 0:
		c.addProblem("port %q stays closed and is not published, since its number would open it to the sources of range %q", label, ranges[i].Name)
		out.leaveUnclaimed()
	case len(ranges) == 0:
		// They may be lost, while the node still guards its number.
		c.addProblem("port %q waits for its range, since Berth has none at all; run berth apply", label)
		out.leaveUnclaimed()
	case c.node.Status.Firewall:
		c.addProblem("port %q is shut and is not published, since it is not in the range that it asks for", label)
		out.shut()
	}
}

func (c *claimer) addPort(p *nomad.PortPlan, m nomadapi.PortMapping) {
	out := c.observe("", p.Have.Label, m)
	out.Aliases, out.Allow, out.Protocol = p.Options.Aliases, p.Options.Allow, cmp.Or(p.Protocol(), out.Protocol)
	// Nomad's scheduler knows nothing of a range's nodes.
	if p.Range.Name != "" && p.NeedsRange() && p.Method != nomad.ByForwarding && !p.Range.AppliesTo(c.node.Labels) {
		state := "is open to anyone"
		if c.node.Status.Firewall {
			state = "is shut and is not published"
			out.shut()
		}
		c.addProblem("port %q %s, since node %s does not have range %q; constrain the group to the range's nodes, or widen those", m.Label, state, c.node.Name, p.Range.Name)
	}
	switch {
	case p.Sidecar != nil:
		out.Sidecar, out.Protocol, out.sidecarOf = true, api.TCP, p.Sidecar.Index
	case p.Method != nomad.ByForwarding:
	case p.NeedsRange() || c.node.Status.Firewall && p.Range.AppliesTo(c.node.Labels):
		out.TargetPort, out.TwinPort = cmp.Or(p.Options.TargetPort, out.Target()), out.HostPort
		out.Policy, out.Range, out.HostPort = api.PolicyDynamic, p.Range.Name, 0
		if !p.Range.Holds(out.Protocol, out.HostAddress) {
			out.HostAddress = netip.Addr{} // the range's network gives one
		}
		if !c.node.Status.Firewall {
			c.addProblem("port %q is neither forwarded nor guarded: node %s has no `berth agent` with a firewall", m.Label, c.node.Name)
		}
	}
}

// observe adds a port with the numbers that Nomad gave it.
func (c *claimer) observe(task, label string, m nomadapi.PortMapping) *claimedPort {
	p := &claimedPort{task: task, label: label, sidecarOf: -1, mapping: m, Port: api.Port{
		Name: nomad.PortName(label), Protocol: api.TCPUDP, HostPort: api.HostPort(m.Value), TargetPort: api.TargetPort(max(m.To, 0)),
	}}
	if at, err := netip.ParseAddr(m.HostIP); err == nil && at != c.node.Address && !at.IsUnspecified() {
		p.HostAddress = at
	}
	if slices.ContainsFunc(c.ports, func(o *claimedPort) bool { return api.EnvName(o.Name) == api.EnvName(p.Name) }) {
		p.Name = nomad.PortName(cmp.Or(task, strconv.Itoa(len(c.ports))) + "-" + label)
	}
	c.ports = append(c.ports, p)
	return p
}

func (c *claimer) addTaskPorts() {
	for _, task := range slices.Sorted(maps.Keys(c.AllocatedResources.Tasks)) {
		for _, n := range c.AllocatedResources.Tasks[task].Networks {
			for _, p := range n.ports() {
				c.observe(task, p.Label, nomadapi.PortMapping{Value: p.Value, To: p.To, HostIP: n.IP})
			}
		}
	}
}

// declaredServices returns the group's services, and then its tasks'.
func (c *claimer) declaredServices() (all []groupService) {
	for i, s := range c.group.Services {
		all = append(all, groupService{service: s, index: i, position: i})
	}
	for _, t := range c.group.Tasks {
		for _, s := range t.Services {
			all = append(all, groupService{service: s, task: t, index: -1, position: len(all)})
		}
	}
	return all
}

// groupServices returns the services, or one named after the group if it has none.
func (c *claimer) groupServices() []groupService {
	if all := c.declaredServices(); len(all) > 0 {
		return all
	}
	return []groupService{{service: service{Name: c.Job.key().id + "-" + c.group.Name}, index: -1}}
}

func (c *claimer) expand(o groupService, text string) string {
	scope := c.scope
	if len(o.task.Meta) > 0 {
		scope.Meta = map[string]string{}
		maps.Copy(scope.Meta, c.group.Meta)
		maps.Copy(scope.Meta, o.task.Meta)
	}
	return scope.ExpandAll(text, o.task.Name)
}

func (c *claimer) serviceName(o groupService) string {
	suffix := ""
	if c.Job.Namespace != nomadapi.DefaultNamespace {
		suffix = "." + nomad.Shorten(c.Job.Namespace, 128)
	}
	return nomad.Shorten(c.expand(o, cmp.Or(o.Name, "${BASE}")), api.MaxName-len(suffix)) + suffix
}

// portsOf returns a service's own port, if it can be dialled, and its sidecar's.
func (c *claimer) portsOf(o groupService, own *claimedPort) (ports []*claimedPort) {
	if own != nil {
		ports = append(ports, own)
	}
	for _, p := range c.ports {
		if o.index >= 0 && p.sidecarOf == o.index && !slices.Contains(ports, p) {
			ports = append(ports, p)
		}
	}
	return ports
}

// labelled returns the declared port that a service means by a label, or nil.
func (c *claimer) labelled(o groupService, label string) *claimedPort {
	for _, fits := range []func(*claimedPort) bool{
		func(p *claimedPort) bool { return p.label == label && p.task == o.task.Name },
		func(p *claimedPort) bool { return p.label == label && p.task == "" },
		func(p *claimedPort) bool { return p.standsFor(label) },
	} {
		if i := slices.IndexFunc(c.ports, fits); i >= 0 {
			return c.ports[i]
		}
	}
	return nil
}

// servicePort returns the host port that a service names, adding it if it is a
// literal number that can be dialled.
func (c *claimer) servicePort(o groupService) *claimedPort {
	label := c.expand(o, o.PortLabel)
	if p := c.labelled(o, label); p != nil {
		return p
	}
	number, _ := strconv.Atoi(label) // zero for a label
	if number < 1 || number > api.MaxPort {
		return nil
	}
	if i := slices.IndexFunc(c.ports, func(p *claimedPort) bool { return int(p.Target()) == number && !p.Sidecar }); i >= 0 {
		return c.ports[i]
	}
	if c.group.isolated() {
		return nil
	}
	return c.observe("", label, nomadapi.PortMapping{HostIP: c.node.Address.String(), Value: number})
}

// standsFor reports whether text is a variable for one of the port's numbers.
func (p *claimedPort) standsFor(text string) bool {
	env, ok := nomad.PortOfVariable(text)
	return ok && env == api.EnvName(p.label)
}

// claimsOf returns the forwarded and the observed claim of a service, as far as they have ports.
func (c *claimer) claimsOf(o groupService, base api.Claim, has offer, ready bool) (all []wantedClaim) {
	target, _ := netip.ParseAddr(c.NetworkStatus.Address) // zero until the allocation has one
	forwarded, observed := wantedClaim{Claim: base}, wantedClaim{Claim: base}
	forwarded.Name, forwarded.TargetAddress = base.Name+forwardedSuffix, target
	forwarded.Ready = new(ready && target.IsValid() && c.node.Status.Firewall)
	observed.ManagedBy, observed.Ready = api.ManagedByNomad, &ready
	forwarded.Labels, observed.Labels = maps.Clone(c.labels), maps.Clone(c.labels)
	forwarded.Labels[api.ObjectUIDLabel] = c.ID

	tags := c.tagLabels(o)
	for _, p := range has.ports {
		into := &observed
		switch {
		case p.forwarded() && p.holder == "":
			into, p.holder = &forwarded, forwarded.Name
		case p.forwarded():
			observed.sharesPortOf = p.holder
		case p.closed && p == has.own:
			observed.Ready = new(false)
		case p.target.IsValid():
			observed.TargetAddress = p.target
		}
		// With the tags on both claims, a proxy would be sent to the first port of each.
		into.Ports = append(into.Ports, p.Port)
		if p == has.own {
			maps.Copy(into.Labels, tags)
		}
	}
	c.checkHealthPort(tags, has)
	if has.own == nil && len(tags) > 0 && !has.offHost {
		c.addProblem("the tags of service %s are not carried over, since it has no host port; name one in its port", base.Service)
	}
	return slices.DeleteFunc([]wantedClaim{forwarded, observed}, func(w wantedClaim) bool { return len(w.Ports) == 0 })
}
