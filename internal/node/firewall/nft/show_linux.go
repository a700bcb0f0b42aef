package nft

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Show reads the table back from the kernel. It needs no agent and no server.
func Show() (firewall.Listing, error) {
	listing := firewall.Listing{Ranges: []firewall.ListedRange{}, Ports: []firewall.ListedPort{}}
	l, err := dial()
	if err != nil {
		return listing, err
	}
	defer l.close()
	if listing.Installed, err = l.intact(); err != nil || !listing.Installed {
		return listing, err
	}
	return l.list()
}

// Installed is [Show] for a caller that asks only whether there is a table. It reads no sets.
func Installed() (bool, error) {
	l, err := dial()
	if err != nil {
		return false, err
	}
	defer l.close()
	return l.intact()
}

// intact reports whether there is a table, with an error if it has been altered.
func (l *link) intact() (bool, error) {
	if installed, err := l.installed(); err != nil || !installed {
		return false, err
	}
	return true, l.checkIntact()
}

// checkIntact notices a flush of the table's rules. Sets outlast that, and
// would read as if they were in force.
func (l *link) checkIntact() error {
	rules, err := l.conn.GetRules(table(), &nftables.Chain{Name: guardChain})
	if err != nil {
		return Explain(err)
	}
	if len(rules) == 0 {
		return errors.New("the table has been altered, and may filter nothing; an agent repairs it when it starts. To see it as it is: nft list table inet " + firewall.TableName)
	}
	return nil
}

// list reads the sets of a table that exists.
func (l *link) list() (firewall.Listing, error) {
	ranges, err := l.listRanges()
	if err != nil {
		return firewall.Listing{}, err
	}
	ports, err := l.listPorts(ranges)
	if err != nil {
		return firewall.Listing{}, err
	}
	access, err := l.listAccess()
	return firewall.Listing{Installed: true, Ranges: ranges, Ports: ports, Access: access, Opened: l.portsIn(setOpened)}, err
}

func (l *link) listSources(name string) ([]netip.Prefix, error) {
	sources := []netip.Prefix{}
	for _, f := range families() {
		els, err := l.elements(allowSet(f, name))
		if err != nil {
			return nil, Explain(err)
		}
		for _, i := range intervalsOf(els) {
			sources = append(sources, i.networks()...)
		}
	}
	return sources, nil
}

func (l *link) listPorts(ranges []firewall.ListedRange) ([]firewall.ListedPort, error) {
	actions := map[firewall.Kind]string{firewall.KindOpen: firewall.ActionOpen, firewall.KindShut: firewall.ActionShut, firewall.KindTwin: firewall.ActionTwin, firewall.KindForward: firewall.ActionForward, firewall.KindGuardedTarget: firewall.ActionGuardTarget, firewall.KindOwn: firewall.ActionOwn}
	present, err := l.conn.GetSets(table())
	if err != nil {
		return nil, Explain(err)
	}
	var ports []firewall.ListedPort
	lists := l.describedLists()
	for _, declared := range present {
		set, ok := parseEntrySet(declared.Name)
		if !ok || actions[set.kind] == "" {
			continue
		}
		els, err := l.elements(set.name())
		if err != nil {
			return nil, Explain(err)
		}
		for _, el := range els {
			p := listedPort(set, el, ranges)
			if name := firewall.RangeOfKey(p.Range); name != p.Range {
				p.Range, p.Allow = name, strings.Trim(fmt.Sprint(firewall.CallersOf(lists[p.Range+" allow"]).List()), "[]")
			}
			p.Action = actions[set.kind]
			ports = append(ports, p)
		}
	}
	return condense(ports), nil
}

func listedPort(set entrySet, el nftables.SetElement, ranges []firewall.ListedRange) firewall.ListedPort {
	address, protocol, number := set.parseKey(el.Key)
	span := firewall.Key{Port: number, Width: set.width}.Span()
	p := firewall.ListedPort{Ports: api.Spans{span}, Protocol: protocol, Address: address}
	if set.family != "" && !address.IsValid() {
		p.Address = pick(set.family, netip.IPv4Unspecified(), netip.IPv6Unspecified())
	}
	if set.kind == firewall.KindGuardedTarget || set.kind == firewall.KindTwin || set.kind == firewall.KindOwn {
		p.Range = set.rangeName
		return p
	}
	switch set.value() {
	case valueEndpoint:
		p.To = endpointOf(el.Val)
	case valueAddress:
		target, _ := netip.AddrFromSlice(el.Val)
		p.To = netip.AddrPortFrom(target, number)
	}
	for _, r := range ranges {
		in := api.Range{Ports: r.Ports, Protocol: r.Protocol, Network: r.Network}
		if in.Ports.Contains(span.First) && in.Holds(protocol, address) || in.IsOther() && p.Range == "" {
			p.Range = r.Name
		}
	}
	return p
}

// condense joins tiles into runs, and the two families into one row.
func condense(ports []firewall.ListedPort) []firewall.ListedPort {
	byKind := func(a, b firewall.ListedPort) int {
		return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), -cmp.Compare(a.Action, b.Action), cmp.Compare(a.Range, b.Range), cmp.Compare(a.Allow, b.Allow))
	}
	byNumber := func(a, b firewall.ListedPort) int { return cmp.Compare(a.Ports[0].First, b.Ports[0].First) }
	slices.SortFunc(ports, func(a, b firewall.ListedPort) int {
		return cmp.Or(byKind(a, b), a.Address.Compare(b.Address), byNumber(a, b))
	})
	runs := []firewall.ListedPort{}
	for _, p := range ports {
		if n := len(runs) - 1; n >= 0 && byKind(runs[n], p) == 0 && continues(p, runs[n]) {
			runs[n].Ports[0].Last = p.Ports[0].Last
		} else {
			runs = append(runs, p)
		}
	}
	slices.SortStableFunc(runs, func(a, b firewall.ListedPort) int { return cmp.Or(byNumber(a, b), byKind(a, b)) })
	rows := []firewall.ListedPort{}
	for _, p := range runs {
		if n := len(rows) - 1; n >= 0 && byKind(rows[n], p) == 0 && !p.To.IsValid() &&
			rows[n].Ports[0] == p.Ports[0] && rows[n].Address.IsUnspecified() && p.Address.IsUnspecified() {
			rows[n].Address = netip.Addr{}
		} else {
			rows = append(rows, p)
		}
	}
	return rows
}

func continues(p, run firewall.ListedPort) bool {
	return run.Address == p.Address && run.Ports[0].Last+1 == p.Ports[0].First &&
		run.To.Addr() == p.To.Addr() && (!p.To.IsValid() || int(run.To.Port())+run.Ports.Size() == int(p.To.Port()))
}
