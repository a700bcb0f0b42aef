package nft

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// Another table can stop a forward, by dropping its packets or by keeping them
// from connection tracking. Reading that table would be guesswork, so the rules
// note the ports at which a caller was let in, and has not come out again.

const (
	triedChain     = "tried"
	untrackedChain = "untracked_forward"
	// evidenceFor is how long a caller counts who got through, or who did not.
	evidenceFor = 10 * time.Minute
)

func stoppedSet(p api.Protocol) string { return "stopped_" + string(p) }
func passedSet(p api.Protocol) string  { return "passed_" + string(p) }

func (b *builder) watchForwards() {
	var tried, untracked []step
	for _, p := range api.TCPUDP.Each() {
		b.set(learnt(stoppedSet(p), nftables.TypeInetService, evidenceFor))
		b.set(learnt(passedSet(p), nftables.TypeInetService, evidenceFor))
		tried = append(tried, rule(isProtocol(p), notIn(passedSet(p), dport()), remember(stoppedSet(p), dport())))
		untracked = append(untracked, rule(isProtocol(p), remember(stoppedSet(p), dport())))
	}
	b.chain(triedChain, tried...)
	// It cannot be translated, and would reach the host itself.
	b.chain(untrackedChain, append(untracked, drop())...)
}

// notePassed takes the first packet of a translated flow for evidence that its port is not stopped.
func (b *builder) notePassed() (rules []step) {
	for _, p := range api.TCPUDP.Each() {
		port := tracked(expr.CtKeyPROTODST, 2)
		rules = append(rules, rule(isFirstPacket(), isProtocol(p), remember(passedSet(p), port), forget(stoppedSet(p), port)))
	}
	return when(b.forwards(), rules...)
}

// stopped returns the forwarded ports whose last callers did not get through.
func (l *link) stopped() api.PortSet {
	return api.PortSet{TCP: l.portsIn(stoppedSet(api.TCP)), UDP: l.portsIn(stoppedSet(api.UDP))}
}

// portsIn reads a set of single ports. One that is missing has none.
func (l *link) portsIn(set string) api.Spans {
	els, _ := l.elements(set)
	spans := make([]api.Span, len(els))
	for i, el := range els {
		port := api.HostPort(binary.BigEndian.Uint16(el.Key))
		spans[i] = api.Span{First: port, Last: port}
	}
	return api.MergeSpans(spans...)
}

// forgetStopped keeps what befell a forward from being held against the port's next one.
func (tx *transaction) forgetStopped(p *plan, removed []firewall.Entry) {
	if slices.ContainsFunc(removed, func(e firewall.Entry) bool { return e.Kind == firewall.KindForwarded }) && p.forwards() {
		tx.flushSet(stoppedSet(api.TCP))
		tx.flushSet(stoppedSet(api.UDP))
	}
}
