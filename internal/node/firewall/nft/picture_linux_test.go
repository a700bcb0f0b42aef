package nft

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/node/firewall/flows"
)

// picture is a connection that prints what it is sent, much as nft would list it.
type picture struct {
	lines []string
	// chains has the rules of each chain, which are printed under its line.
	chains map[string][]string
	types  map[string]*nftables.Set
}

func newPicture() *picture {
	return &picture{chains: map[string][]string{}, types: map[string]*nftables.Set{}}
}

func (p *picture) printf(format string, args ...any) {
	p.lines = append(p.lines, fmt.Sprintf(format, args...))
}

// take returns what has been sent since the last call. The sets of entries come in no order, so elements go last, sorted.
func (p *picture) take() string {
	var text, elements []string
	for _, line := range p.lines {
		if strings.Contains(line, " element ") {
			elements = append(elements, line)
			continue
		}
		name, isChain := strings.CutPrefix(line, "chain ")
		name, _, _ = strings.Cut(name, " ")
		if !isChain {
			text = append(text, line)
		} else if rules := p.chains[name]; len(rules) > 0 {
			text = append(text, line+"\n\t"+strings.Join(rules, "\n\t"))
		} else {
			text = append(text, line)
		}
	}
	slices.Sort(elements)
	p.lines, p.chains = nil, map[string][]string{}
	return strings.Join(append(text, elements...), "\n") + "\n"
}

func (p *picture) AddTable(t *nftables.Table) *nftables.Table { return t }
func (p *picture) DelTable(*nftables.Table)                   {}
func (p *picture) FlushChain(c *nftables.Chain)               { p.printf("chain %s is replaced by", c.Name) }
func (p *picture) DelChain(c *nftables.Chain)                 { p.printf("delete chain %s", c.Name) }
func (p *picture) FlushSet(s *nftables.Set)                   { p.printf("flush set %s", s.Name) }
func (p *picture) DelSet(s *nftables.Set)                     { p.printf("delete set %s", s.Name) }
func (p *picture) DeleteObject(o nftables.Obj) {
	p.printf("delete counter %s", o.(*nftables.CounterObj).Name)
}

func (p *picture) AddObj(o nftables.Obj) nftables.Obj {
	p.printf("counter %s", o.(*nftables.CounterObj).Name)
	return o
}

func (p *picture) AddChain(c *nftables.Chain) *nftables.Chain {
	if c.Hooknum == nil {
		p.printf("chain %s", c.Name)
	} else {
		p.printf("chain %s (%s hook %s, priority %d)", c.Name, c.Type, []string{"prerouting", "input", "forward", "output", "postrouting"}[*c.Hooknum], *c.Priority)
	}
	return c
}

func (p *picture) AddRule(r *nftables.Rule) *nftables.Rule {
	p.chains[r.Chain.Name] = append(p.chains[r.Chain.Name], ruleText(r.Exprs))
	return r
}

func (p *picture) AddSet(s *nftables.Set, _ []nftables.SetElement) error {
	p.types[s.Name] = s
	text := "set " + s.Name + " of " + s.KeyType.Name
	if s.IsMap {
		text += " : " + s.DataType.Name
	}
	if s.Dynamic {
		text += fmt.Sprint(", up to ", s.Size)
	}
	if s.Timeout > 0 {
		text += fmt.Sprint(", for ", s.Timeout)
	}
	p.printf("%s", text)
	return nil
}

func (p *picture) SetAddElements(s *nftables.Set, els []nftables.SetElement) error {
	return p.elements("add", s.Name, els)
}

func (p *picture) SetDeleteElements(s *nftables.Set, els []nftables.SetElement) error {
	return p.elements("delete", s.Name, els)
}

func (p *picture) elements(verb, set string, els []nftables.SetElement) error {
	declared := p.types[set]
	if declared == nil {
		return fmt.Errorf("there is no set %s", set)
	}
	for _, el := range els {
		text := valuesText(declared.KeyType.Name, el.Key)
		switch {
		case el.IntervalEnd:
			text += " (is past the end)"
		case el.VerdictData != nil:
			text += " : " + verdictText(el.VerdictData)
		case el.Val != nil:
			text += " : " + valuesText(declared.DataType.Name, el.Val)
		}
		if el.Timeout > 0 {
			text += fmt.Sprint(" for ", el.Timeout.Round(time.Second))
		}
		if el.Comment != "" {
			text += fmt.Sprintf(" %q", el.Comment)
		}
		p.printf("%s element %s %s", verb, set, text)
	}
	return nil
}

// valuesText reads a concatenation.
func valuesText(types string, data []byte) string {
	var parts []string
	for kind := range strings.SplitSeq(types, " . ") {
		size := map[string]int{"ipv4_addr": 4, "ipv6_addr": 16, "inet_proto": 1, "inet_service": 2, "mark": 4}[kind]
		parts, data = append(parts, valueText(kind, data[:size])), data[min((size+3)/4*4, len(data)):]
	}
	return strings.Join(parts, " . ")
}

// valueText reads what a field, or a type, is compared with.
func valueText(field string, data []byte) string {
	names := map[string]map[uint32]string{
		"family": {unix.NFPROTO_IPV4: "ipv4", unix.NFPROTO_IPV6: "ipv6"}, "pkttype": {unix.PACKET_HOST: "host"}, "direction": {0: "original", 1: "reply"},
		"protocol": {unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp"}, "inet_proto": {unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp"},
		"iif": {0: "none", 1: "lo"}, "oif": {1: "lo"}, "sdif": {0: "none"}, "flag": {2: "2"}, "state": {0: "0", 8: "new", 64: "untracked"}, "status": {0: "0", 8: "confirmed", 16: "snat", 32: "dnat"},
		"type":  {unix.RTN_LOCAL: "local", unix.RTN_BROADCAST: "broadcast", unix.RTN_ANYCAST: "anycast", unix.RTN_MULTICAST: "multicast"},
		"flags": {0x02: "syn", 0x12: "syn|ack"},
	}
	words := strings.Fields(field)
	if known := names[words[len(words)-1]]; known != nil {
		return cmp.Or(known[binary.NativeEndian.Uint32(append(slices.Clone(data), 0, 0, 0))], fmt.Sprintf("%#x", data))
	}
	if strings.HasSuffix(field, "ifname") {
		return fmt.Sprintf("%q", strings.TrimRight(string(data), "\x00")) + map[bool]string{true: "*"}[len(data) < unix.IFNAMSIZ]
	}
	if field == "mark" {
		return fmt.Sprint(binary.NativeEndian.Uint32(data))
	}
	if field == "labels" {
		labels := map[string]string{string(flows.LabelCalled.Bytes()): "called", string(flows.LabelServed.Bytes()): "served", string(flows.LabelWorkload.Bytes()): "workload", string(flows.LabelUnranged.Bytes()): "unranged"}
		return cmp.Or(labels[string(data)], "0")
	}
	if address, ok := netip.AddrFromSlice(data); ok {
		return address.String()
	}
	return fmt.Sprint(binary.BigEndian.Uint16(data))
}

func verdictText(v *expr.Verdict) string {
	kinds := map[expr.VerdictKind]string{expr.VerdictAccept: "accept", expr.VerdictDrop: "drop", expr.VerdictReturn: "return", expr.VerdictJump: "jump", expr.VerdictGoto: "goto"}
	return strings.TrimSpace(kinds[v.Kind] + " " + v.Chain)
}

// register is what a rule has loaded.
type register struct {
	field, mask string
	data        []byte
}

func (r register) String() string { return strings.TrimSuffix(r.field+" & "+r.mask, " & ") }

func payloadName(e *expr.Payload) string {
	if e.Base == expr.PayloadBaseTransportHeader {
		return map[uint32]string{0: "sport", 2: "dport", 13: "tcp flags"}[e.Offset]
	}
	return map[[2]uint32]string{{12, 4}: "saddr", {16, 4}: "daddr", {8, 16}: "saddr", {24, 16}: "daddr"}[[2]uint32{e.Offset, e.Len}]
}

// ruleText follows a rule's registers, so that it shows what the kernel would do.
func ruleText(exprs []expr.Any) string {
	var words []string
	var loaded []register
	say := func(format string, args ...any) { words = append(words, fmt.Sprintf(format, args...)) }
	load := func(at uint32, r register) {
		if at == first {
			loaded = nil
		}
		loaded = append(loaded, r)
	}
	key := func() string {
		var parts []string
		for _, r := range loaded {
			parts = append(parts, r.String())
		}
		return strings.Join(parts, " . ")
	}
	not := map[bool]string{true: "!= "}
	for _, e := range exprs {
		switch e := e.(type) {
		case *expr.Meta:
			names := map[expr.MetaKey]string{expr.MetaKeyNFPROTO: "family", expr.MetaKeyL4PROTO: "protocol", expr.MetaKeyPKTTYPE: "pkttype", expr.MetaKeyIIF: "iif", expr.MetaKeyOIF: "oif", expr.MetaKeyIIFNAME: "iifname", expr.MetaKeyOIFNAME: "oifname", metaSDIF: "sdif"}
			load(e.Register, register{field: names[e.Key]})
		case *expr.Fib:
			load(e.Register, register{field: map[bool]string{true: "saddr", false: "daddr"}[e.FlagSADDR] + " type"})
		case *expr.Reject:
			say("reset")
		case *expr.Socket:
			names := map[expr.SocketKey]string{expr.SocketKeyTransparent: "socket's flag", expr.SocketKeyCgroupv2: fmt.Sprint("socket's cgroup at level ", e.Level)}
			load(e.Register, register{field: names[e.Key]})
		case *expr.Immediate:
			load(e.Register, register{data: e.Data})
		case *expr.Ct:
			name := map[expr.CtKey]string{expr.CtKeyDIRECTION: "direction", expr.CtKeySTATE: "state", expr.CtKeySTATUS: "status", expr.CtKeyLABELS: "labels", expr.CtKeyPROTODST: "dialled port"}[e.Key]
			if e.SourceRegister {
				say("label %s", valueText(name, loaded[0].data))
			} else {
				load(e.Register, register{field: name})
			}
		case *expr.Payload:
			if name := payloadName(e); e.OperationType == expr.PayloadLoad {
				load(e.DestRegister, register{field: name})
			} else if loaded[0].data != nil {
				say("set %s to %s", name, valueText(name, loaded[0].data))
			} else {
				say("set %s to %s", name, key())
			}
		case *expr.Bitwise:
			last := &loaded[len(loaded)-1]
			last.mask = valueText(last.field, e.Mask)
		case *expr.Cmp:
			say("%s %s%s", key(), not[e.Op == expr.CmpOpNeq], valueText(loaded[0].field, e.Data))
		case *expr.Range:
			say("%s %s%s-%s", key(), not[e.Op == expr.CmpOpNeq], valueText("port", e.FromData), valueText("port", e.ToData))
		case *expr.Lookup:
			say("%s %s%s@%s", key(), not[e.Invert], map[bool]string{true: "map "}[e.IsDestRegSet], e.SetName)
		case *expr.Dynset:
			say("%s @%s { %s%s }", []string{"add", "update", "delete"}[e.Operation], e.SetName, key(), statesText(e.Exprs))
		case *expr.NAT:
			say("%s to that%s", map[expr.NATType]string{expr.NATTypeDestNAT: "dnat", expr.NATTypeSourceNAT: "snat"}[e.Type], map[bool]string{true: " address"}[e.RegProtoMin == 0])
		case *expr.Masq:
			say("masquerade")
		case *expr.Objref:
			say("count %s", e.Name)
		case *expr.Verdict:
			say("%s", verdictText(e))
		default:
			say("%#v", e)
		}
	}
	return strings.Join(words, ", ")
}

func statesText(states []expr.Any) (text string) {
	for _, state := range states {
		switch state := state.(type) {
		case *expr.Limit:
			text += fmt.Sprintf(" over %d a second: %t", state.Rate, state.Over)
		case *expr.Connlimit:
			text += fmt.Sprintf(" over %d flows: %t", state.Count, state.Flags == expr.NFT_CONNLIMIT_F_INV)
		default:
			text += " counter"
		}
	}
	return text
}
