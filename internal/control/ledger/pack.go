package ledger

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/berth/berth/api"
)

// A claim is stored, and kept in memory, in the protocol buffer wire format: a
// quarter of the size of its JSON, and one object for the garbage collector.
// Unpacking copies no text. The field numbers below are part of the stored
// format: add new ones, and never change or reuse one.
const (
	claimUID protowire.Number = iota + 1
	claimNode
	claimService
	claimLabel // key 1, value 2
	claimTarget
	claimNotReady
	claimPort
	claimManagedBy
	claimTTL
	claimProcess // pid 1, started 2, boot 3, scope 4
	claimMeshPort
	claimUpstream // service 1, local port 2
	claimOwner
	claimCreated
	claimExpires
	claimName
	claimSecondTarget
)

const (
	portName protowire.Number = iota + 1
	portAlias
	portRange
	portProtocol // 0 tcp, 1 udp, 2 both
	portPolicy   // 0 dynamic, 1 fixed, 2 none
	portHost
	portTarget
	portService
	portCount
	portAddress
	portSidecar
	portExpose
	portTwin
	portSticky
	portFamily
	portAllow
)

func protocolCodes() [3]api.Protocol { return [...]api.Protocol{api.TCP, api.UDP, api.TCPUDP} }
func policyCodes() [3]api.Policy {
	return [...]api.Policy{api.PolicyDynamic, api.PolicyFixed, api.PolicyNone}
}

var errDamaged = errors.New("not a packed claim")

type packer []byte

func (b packer) text(n protowire.Number, s string) packer {
	if s == "" {
		return b
	}
	return protowire.AppendString(protowire.AppendTag(b, n, protowire.BytesType), s)
}

func (b packer) message(n protowire.Number, m packer) packer {
	return protowire.AppendBytes(protowire.AppendTag(b, n, protowire.BytesType), m)
}

func (b packer) number(n protowire.Number, v int64) packer {
	if v == 0 {
		return b
	}
	return protowire.AppendVarint(protowire.AppendTag(b, n, protowire.VarintType), uint64(v))
}

func (b packer) flag(n protowire.Number, v bool) packer {
	return b.number(n, int64(protowire.EncodeBool(v)))
}

func (b packer) address(n protowire.Number, a netip.Addr) packer {
	return b.text(n, string(a.AsSlice()))
}

func (b packer) time(n protowire.Number, t time.Time) packer {
	if t.IsZero() {
		return b
	}
	return b.number(n, t.UnixNano())
}

// pack encodes a normalized claim. Equal claims give equal bytes.
func pack(c api.Claim) []byte {
	sub := make(packer, 0, 128)
	b := make(packer, 0, 256).text(claimName, c.Name).text(claimUID, c.UID).text(claimNode, c.Node).text(claimService, c.Service).
		address(claimTarget, c.TargetAddress).flag(claimNotReady, !c.IsReady()).text(claimManagedBy, string(c.ManagedBy)).
		number(claimTTL, int64(c.TTL)).text(claimOwner, c.Owner).time(claimCreated, c.Created).time(claimExpires, c.Expires)
	if len(c.TargetAddresses) > 1 {
		b = b.address(claimSecondTarget, c.TargetAddresses[1])
	}
	if len(c.Labels) > 0 {
		for _, key := range slices.Sorted(maps.Keys(c.Labels)) {
			b = b.message(claimLabel, sub.text(1, key).text(2, c.Labels[key]))
		}
	}
	for _, p := range c.Ports {
		b = b.message(claimPort, sub.port(p))
	}
	if p := c.Process; p != nil {
		b = b.message(claimProcess, sub.number(1, int64(p.PID)).number(2, int64(p.Started)).text(3, p.Boot).text(4, p.Scope))
	}
	if c.Mesh != nil {
		b = b.text(claimMeshPort, c.Mesh.Port)
		for _, u := range c.Mesh.Upstreams {
			b = b.message(claimUpstream, sub.text(1, u.Service).number(2, int64(u.LocalPort)))
		}
	}
	return b
}

func (b packer) port(p api.Port) packer {
	protocols, policies := protocolCodes(), policyCodes()
	b = b.text(portName, p.Name).text(portRange, p.Range).
		number(portProtocol, int64(slices.Index(protocols[:], p.Protocol))).number(portPolicy, int64(slices.Index(policies[:], p.Policy))).
		number(portHost, int64(p.HostPort)).number(portTarget, int64(p.TargetPort)).number(portService, int64(p.ServicePort)).
		number(portCount, int64(p.Count)).address(portAddress, p.HostAddress).text(portFamily, string(p.Family)).
		flag(portSidecar, p.Sidecar).flag(portExpose, p.Expose).number(portTwin, int64(p.TwinPort)).flag(portSticky, p.Sticky)
	for _, alias := range p.Aliases {
		b = b.text(portAlias, alias)
	}
	for _, source := range p.Allow {
		b = b.text(portAllow, string(source))
	}
	return b
}

// fields steps through a message. It reads from a string, so that the texts
// that it returns share the message's memory.
type fields struct {
	rest    string
	damaged *bool

	number protowire.Number
	value  int64
	text   string
}

func (f *fields) varint() uint64 {
	var v uint64
	for i := 0; i < len(f.rest) && i < 10; i++ {
		v |= uint64(f.rest[i]&0x7f) << (7 * i)
		if f.rest[i] < 0x80 {
			f.rest = f.rest[i+1:]
			return v
		}
	}
	*f.damaged = true
	return 0
}

func (f *fields) next() bool {
	if f.rest == "" {
		return false
	}
	number, kind := protowire.DecodeTag(f.varint())
	v := f.varint()
	f.number, f.value, f.text = number, 0, ""
	switch {
	case kind == protowire.VarintType:
		f.value = int64(v)
	case kind == protowire.BytesType && v <= uint64(len(f.rest)):
		f.text, f.rest = f.rest[:v], f.rest[v:]
	default:
		*f.damaged = true
	}
	return !*f.damaged
}

func (f *fields) message() fields { return fields{rest: f.text, damaged: f.damaged} }

// tuple reads a small message whose fields are numbered from 1 to 4.
func (f *fields) tuple() (values [5]int64, texts [5]string) {
	for m := f.message(); m.next(); {
		if m.number >= 1 && m.number <= 4 {
			values[m.number], texts[m.number] = m.value, m.text
		}
	}
	return values, texts
}

func (f *fields) address() netip.Addr {
	a, _ := netip.AddrFromSlice([]byte(f.text))
	return a
}

// code returns the field's value as an index into a table of three.
func (f *fields) code() int64 {
	if f.value < 0 || f.value > 2 {
		*f.damaged = true
		return 0
	}
	return f.value
}

// unpack decodes a claim, appending its ports to ports.
func unpack(data string, ports []api.Port) (api.Claim, error) {
	c := api.Claim{Ports: ports, Ready: new(true)}
	damaged := false
	for f := (fields{rest: data, damaged: &damaged}); f.next(); {
		switch f.number {
		case claimName:
			c.Name = f.text
		case claimUID:
			c.UID = f.text
		case claimNode:
			c.Node = f.text
		case claimService:
			c.Service = f.text
		case claimLabel:
			if c.Labels == nil {
				c.Labels = api.Labels{}
			}
			_, texts := f.tuple()
			c.Labels[texts[1]] = texts[2]
		case claimTarget:
			c.TargetAddress = f.address()
		case claimSecondTarget:
			c.TargetAddresses = []netip.Addr{c.TargetAddress, f.address()}
		case claimNotReady:
			*c.Ready = f.value == 0
		case claimPort:
			c.Ports = append(c.Ports, unpackPort(f.message()))
		case claimManagedBy:
			c.ManagedBy = api.Manager(f.text)
		case claimTTL:
			c.TTL = api.Duration(f.value)
		case claimProcess:
			values, texts := f.tuple()
			c.Process = &api.Process{PID: int(values[1]), Started: uint64(values[2]), Boot: texts[3], Scope: texts[4]}
		case claimMeshPort:
			c.Mesh = &api.Mesh{Port: f.text}
		case claimUpstream:
			if values, texts := f.tuple(); c.Mesh != nil {
				c.Mesh.Upstreams = append(c.Mesh.Upstreams, api.Upstream{Service: texts[1], LocalPort: api.TargetPort(values[2])})
			}
		case claimOwner:
			c.Owner = f.text
		case claimCreated:
			c.Created = time.Unix(0, f.value).UTC()
		case claimExpires:
			c.Expires = time.Unix(0, f.value).UTC()
		}
	}
	if damaged || c.Name == "" || c.Node == "" {
		return api.Claim{}, errDamaged
	}
	return c, nil
}

func unpackPort(f fields) api.Port {
	p := api.Port{Protocol: api.TCP, Policy: api.PolicyDynamic}
	for f.next() {
		switch f.number {
		case portName:
			p.Name = f.text
		case portAlias:
			p.Aliases = append(p.Aliases, f.text)
		case portAllow:
			p.Allow = append(p.Allow, api.Source(f.text))
		case portRange:
			p.Range = f.text
		case portProtocol:
			p.Protocol = protocolCodes()[f.code()]
		case portPolicy:
			p.Policy = policyCodes()[f.code()]
		case portHost:
			p.HostPort = api.HostPort(f.value)
		case portTarget:
			p.TargetPort = api.TargetPort(f.value)
		case portService:
			p.ServicePort = api.ServicePort(f.value)
		case portCount:
			p.Count = int(f.value)
		case portAddress:
			p.HostAddress = f.address()
		case portFamily:
			p.Family = api.Family(f.text)
		case portSidecar:
			p.Sidecar = f.value != 0
		case portExpose:
			p.Expose = f.value != 0
		case portSticky:
			p.Sticky = f.value != 0
		case portTwin:
			p.TwinPort = api.HostPort(f.value)
		}
	}
	if p.HostPort < 0 || p.HostPort > api.MaxPort || p.Count > api.MaxPort || p.Span().Last > api.MaxPort {
		*f.damaged = true
	}
	return p
}
