package firewall

import (
	"net/netip"

	"github.com/berth/berth/api"
)

// demand is all that the rules need to know of one port of a claim, in one
// protocol. Demands can be compared, so a claim that is put again with other
// labels or a later expiry is seen to change nothing.
type demand struct {
	claim, port string
	protocol    api.Protocol
	// span is zero for a port that has only a twin.
	span        api.Span
	hostAddress netip.Addr
	family      api.Family
	// target is zero unless the port is forwarded, or the part is partTarget. A host port plus shift is its target port.
	target netip.Addr
	shift  api.HostPort
	// routed says that other hosts are meant to call the target at its own address.
	routed bool
	shut   bool
	twin   api.HostPort
	part   part
	// own has the port's own sources, separated by spaces.
	own string
	// sidecar marks the port of a sidecar, which its range may open to more callers.
	sidecar bool
	// container says that Docker publishes the port.
	container bool
	// notOnHost says that the span only chooses the range that guards the target.
	notOnHost bool
}

// part says which of a port's entries a demand stands for.
type part uint8

const (
	partAll          part = iota
	partAccess            // all but the translations
	partTranslations      // the entries of KindForward and KindSender
	partTarget            // only those at the target, to which another system forwards
)

// demandsByClaim has no demands for a claim that is to go.
type demandsByClaim map[string][]demand

func demandsAfter(removed, put []api.Claim) demandsByClaim {
	claims := demandsByClaim{}
	for _, c := range removed {
		claims[c.Name] = nil
	}
	for _, c := range put {
		claims[c.Name] = demandsOf(c)
	}
	return claims
}

func demandsOf(c api.Claim) []demand {
	var all []demand
	for _, p := range c.Ports {
		d := demand{claim: c.Name, port: p.Name, twin: p.TwinPort, sidecar: p.Sidecar}
		if p.HostPort == 0 {
			if p.TwinPort != 0 {
				all = append(all, d)
			}
			continue
		}
		d.span, d.hostAddress, d.family, d.shut = p.Span(), p.HostAddress, p.Family, c.Shut(p)
		d.container = c.DockerPublishes() || c.ManagedBy == containerManager
		d.notOnHost = isRoutedTarget(c)
		d.own = ownText(p.Allow)
		for _, d.protocol = range p.Protocol.Each() {
			if !c.Forwarded() && c.ManagedBy != containerManager {
				all = append(all, d)
			}
			for _, target := range c.Targets() {
				all = append(all, d.leadingTo(target, c, p))
			}
		}
	}
	return all
}

func ownText(sources []api.Source) (text string) {
	for _, source := range sources {
		text += string(source) + " "
	}
	return text
}

// leadingTo returns the demand of a port that leads to one of its claim's targets.
func (d demand) leadingTo(target netip.Addr, c api.Claim, p api.Port) demand {
	d.target, d.shift = target, api.HostPort(p.Target())-p.HostPort
	d.shut = d.shut || p.HostAddress.IsLoopback()
	d.routed = c.Labels[api.ClusterLabel] != "" || c.Observed() && c.ManagedBy != containerManager
	if c.Observed() {
		d.part, d.twin = partTarget, 0
	}
	return d
}

// pieces splits a demand so that no piece has more than some hundred entries.
// Only a block that is forwarded to other numbers needs that: nftables cannot
// add, so each of its numbers takes a translation of its own.
func (d demand) pieces() []demand {
	const perPiece = 64
	if d.shift == 0 || d.part == partTarget || d.span.Size() <= perPiece {
		return []demand{d}
	}
	piece := d
	piece.part = partAccess
	pieces := []demand{piece}
	piece.part = partTranslations
	for first := d.span.First; first <= d.span.Last; first += perPiece {
		piece.span = api.Span{First: first, Last: min(first+perPiece-1, d.span.Last)}
		pieces = append(pieces, piece)
	}
	return pieces
}

// weight is about how many entries a demand has.
func (d demand) weight() int {
	weight := 0
	if d.shift != 0 && d.part != partAccess && d.part != partTarget {
		weight = 2 * d.span.Size()
	}
	if d.part == partTranslations {
		return weight
	}
	perTile := 2
	if d.target.IsValid() {
		perTile = 6
	}
	if d.own != "" {
		perTile += 2
	}
	for range tiles(d.span) {
		weight += perTile
	}
	return weight
}

// outweighs stops counting at the limit.
func outweighs(demands []demand, limit int) bool {
	for _, d := range demands {
		limit -= d.weight()
		if limit < 0 {
			return true
		}
	}
	return false
}

func (d demand) overlaps(o demand) bool { return d.protocol == o.protocol && d.span.Overlaps(o.span) }

// edits says how often each demand is to be added, or if negative, withdrawn.
type edits map[demand]int

// add lets a demand and its withdrawal cancel out.
func (e edits) add(d demand, times int) {
	e[d] += times
	if e[d] == 0 {
		delete(e, d)
	}
}

func (e edits) weight() int {
	weight := 0
	for d := range e {
		weight += d.weight()
	}
	return weight
}
