package refresh

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/berth/berth/api"
)

// A name is looked up again as its TTL ends, within these bounds.
const (
	shortestTTL = 5 * time.Second
	longestTTL  = time.Hour
)

// lookUp returns a name's addresses, and how long they hold. A name that does not exist has none.
func lookUp(ctx context.Context, resolvers []string, name string) (api.NetworkSet, time.Duration, error) {
	if len(resolvers) == 0 {
		host, err := dns.ClientConfigFromFile("/etc/resolv.conf")
		if err != nil {
			return api.NetworkSet{}, 0, fmt.Errorf("finding this server's resolvers: %w", err)
		}
		for _, server := range host.Servers {
			resolvers = append(resolvers, net.JoinHostPort(server, host.Port))
		}
	}
	l := lookup{resolvers: slices.Clone(resolvers), ttl: longestTTL}
	for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		if err := l.follow(ctx, dns.Fqdn(name), kind); err != nil {
			return api.NetworkSet{}, 0, fmt.Errorf("looking up %s of %s: %w", dns.TypeToString[kind], name, err)
		}
	}
	if len(l.found) == 0 {
		l.ttl = min(l.ttl, longestLookupPause)
	}
	return api.NewNetworkSet(l.found...), max(l.ttl, shortestTTL), nil
}

// lookup gathers the answers for one name.
type lookup struct {
	resolvers []string
	found     []netip.Prefix
	ttl       time.Duration
}

// follow takes the records of a name, or of what it is an alias for, and of no other name.
func (l *lookup) follow(ctx context.Context, name string, kind uint16) error {
	const maxAliases = 16
	var reply *dns.Msg
	for range maxAliases {
		owned := func(rr dns.RR) bool { return strings.EqualFold(rr.Header().Name, name) }
		if reply == nil || !slices.ContainsFunc(reply.Answer, owned) {
			var err error
			if reply, err = l.ask(ctx, name, kind); err != nil {
				return err
			}
		}
		alias := ""
		for _, rr := range reply.Answer {
			if owned(rr) {
				alias = cmp.Or(l.take(rr, kind), alias)
			}
		}
		if alias == "" {
			if len(reply.Answer) == 0 && len(l.found) == 0 && kind == dns.TypeAAAA {
				l.ttl = min(l.ttl, absentFor(reply))
			}
			return nil
		}
		name = alias
	}
	return errors.New("its aliases go round in a circle")
}

// take notes an address, or returns the target of an alias.
func (l *lookup) take(rr dns.RR, kind uint16) (alias string) {
	var ip net.IP
	switch record := rr.(type) {
	case *dns.CNAME:
		alias = record.Target
	case *dns.A:
		ip = record.A
	case *dns.AAAA:
		ip = record.AAAA
	}
	if a, ok := netip.AddrFromSlice(ip); ok && rr.Header().Rrtype == kind {
		l.found = append(l.found, netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen()))
	}
	l.ttl = min(l.ttl, time.Duration(rr.Header().Ttl)*time.Second)
	return alias
}

// absentFor returns how long a reply without records holds.
func absentFor(reply *dns.Msg) time.Duration {
	for _, rr := range reply.Ns {
		if soa, ok := rr.(*dns.SOA); ok {
			return time.Duration(min(soa.Minttl, soa.Hdr.Ttl)) * time.Second
		}
	}
	return 0
}

// ask returns the reply of the first resolver that knows the answer. That one is asked first from then on.
func (l *lookup) ask(ctx context.Context, name string, kind uint16) (reply *dns.Msg, err error) {
	err = errors.New("/etc/resolv.conf names no nameserver")
	for i, resolver := range l.resolvers {
		if reply, err = exchange(ctx, resolver, name, kind); err == nil {
			l.resolvers[0], l.resolvers[i] = resolver, l.resolvers[0]
			break
		}
	}
	return reply, err
}

func exchange(ctx context.Context, resolver, name string, kind uint16) (*dns.Msg, error) {
	question := new(dns.Msg).SetQuestion(name, kind)
	reply, _, err := new(dns.Client).ExchangeContext(ctx, question, resolver)
	if reply != nil && reply.Truncated {
		reply, _, err = (&dns.Client{Net: "tcp"}).ExchangeContext(ctx, question, resolver)
	}
	inAuthority := func(kind uint16) bool {
		return slices.ContainsFunc(reply.Ns, func(rr dns.RR) bool { return rr.Header().Rrtype == kind })
	}
	switch {
	case err != nil:
		return nil, err
	case reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError:
		return nil, fmt.Errorf("%s answers %s", resolver, dns.RcodeToString[reply.Rcode])
	case reply.Truncated || len(reply.Question) != 1 || !strings.EqualFold(reply.Question[0].Name, name) || reply.Question[0].Qtype != kind:
		return nil, fmt.Errorf("%s sends an answer that is cut off, or is to another question", resolver)
	case reply.Rcode == dns.RcodeSuccess && len(reply.Answer) == 0 && inAuthority(dns.TypeNS) && !inAuthority(dns.TypeSOA):
		return nil, fmt.Errorf("%s only refers to other servers; name a recursive one in /etc/resolv.conf", resolver)
	}
	return reply, nil
}
