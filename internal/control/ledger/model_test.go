package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
)

// place is one number in one protocol on one node.
type place struct {
	node     string
	protocol api.Protocol
	port     api.HostPort
}

func places(node string, p api.Port) (all []place) {
	for _, protocol := range p.Protocol.Each() {
		for n := p.HostPort; n <= p.Span().Last; n++ {
			all = append(all, place{node, protocol, n})
		}
	}
	return all
}

// model is the ledger's rules on maps, with no bitmaps, batches or packing.
type model struct {
	ports  api.Spans
	claims map[string]api.Claim
	// freed has the order and the name of each number's latest release.
	freed map[place]freedBy
	order int
}

type freedBy struct {
	order int
	name  string
}

func (m *model) holder(at place) string {
	for name, c := range m.claims {
		for _, p := range c.Ports {
			if slices.Contains(places(c.Node, p), at) {
				return name
			}
		}
	}
	return ""
}

// heat returns 0 if a port at this number would use no cooling number, else
// the order of the newest release under it. Fits is false if it is not free.
func (m *model) heat(node string, p api.Port, number api.HostPort) (heat int, fits bool) {
	p.HostPort = number
	for _, at := range places(node, p) {
		if m.holder(at) != "" {
			return 0, false
		}
		heat = max(heat, m.freed[at].order)
	}
	return heat, m.ports.Covers(p.Span())
}

// coolest returns the least heat of any place for a dynamic port.
func (m *model) coolest(node string, p api.Port) (least int, fits bool) {
	for n := api.HostPort(100); n < 120; n++ {
		if heat, ok := m.heat(node, p, n); ok && (!fits || heat < least) {
			least, fits = heat, true
		}
	}
	return least, fits
}

// check compares a decision on a new claim with the rules, and takes it in.
func (m *model) check(t *rapid.T, req api.Claim, d Decision, alone bool) {
	if one := req.Ports[0]; alone && len(req.Ports) == 1 && one.Policy == api.PolicyDynamic {
		least, fits := m.coolest(req.Node, one)
		if fits != (d.Err == nil) {
			t.Fatalf("fits = %t, but the answer is %v", fits, d.Err)
		}
		if fits {
			got := d.Claim.Ports[0]
			if heat, _ := m.heat(req.Node, one, got.HostPort); heat != least && m.freed[places(req.Node, got)[0]].name != req.Name {
				t.Fatalf("got %s with heat %d, but %d was to be had", got.Span(), heat, least)
			}
		}
	}
	if d.Err != nil {
		return
	}
	seen := map[place]bool{}
	for i, p := range d.Claim.Ports {
		asked := req.Ports[i]
		if p.Size() != asked.Size() || p.Protocol != asked.Protocol || asked.HostPort != 0 && p.HostPort != asked.HostPort ||
			asked.HostPort == 0 && !m.ports.Covers(p.Span()) {
			t.Fatalf("asked for %+v, got %+v", asked, p)
		}
		for _, at := range places(req.Node, p) {
			if seen[at] || m.holder(at) != "" {
				t.Fatalf("%v was granted twice", at)
			}
			seen[at] = true
		}
	}
	m.claims[req.Name] = d.Claim
}

func (m *model) release(name string) {
	c := m.claims[name]
	m.order++
	for _, p := range c.Ports {
		for _, at := range places(c.Node, p) {
			if m.ports.Contains(at.port) {
				m.freed[at] = freedBy{m.order, name}
			}
		}
	}
	delete(m.claims, name)
}

func TestTheLedgerAgreesWithANaiveModel(t *testing.T) {
	names := rapid.SampledFrom([]string{"a", "b", "c", "d", "e", "f", "g", "h", "i", "j"})
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld(t, "default=100-105,107-111")
		m := &model{ports: w.state.ranges["default"].Ports, claims: map[string]api.Claim{}, freed: map[place]freedBy{}}
		request := func(t *rapid.T) api.Claim {
			specs := []string{fmt.Sprintf(`{"node":%q}`, rapid.SampledFrom([]string{"n1", "n1", "n2"}).Draw(t, "node"))}
			for i := range rapid.SampledFrom([]int{1, 1, 1, 2, 3}).Draw(t, "ports") {
				specs = append(specs, fmt.Sprintf("p%d,protocol=%s%s", i, rapid.SampledFrom([]string{"tcp", "tcp", "udp", "tcp+udp"}).Draw(t, "protocol"),
					rapid.SampledFrom([]string{"", "", "", ",count=2", ",count=4", ",host=101", ",host=108,count=2", ",host=50"}).Draw(t, "kind")))
			}
			return w.request(names.Draw(t, "name"), specs...)
		}
		t.Repeat(map[string]func(*rapid.T){
			"claim": func(t *rapid.T) {
				requests := rapid.SliceOfN(rapid.Custom(request), 1, 5).Draw(t, "batch")
				b := w.state.NewBatch(w.now)
				for i, req := range requests {
					d := b.Claim(admin(), req, w.uid())
					if old, exists := m.claims[req.Name]; !exists && !d.Later {
						m.check(t, req, d, i == 0)
					} else if d.Err == nil && !d.Later && (d.Created || numbers(d.Claim) != numbers(old)) {
						t.Fatalf("a repeat gave %+v for %+v", d.Claim, old)
					}
				}
				if rapid.Bool().Draw(t, "whole") {
					w.commit(nil, b.Whole())
				} else {
					w.commit(b.Conditions(), b.Parts()...)
				}
			},
			"release": func(t *rapid.T) {
				name := names.Draw(t, "name")
				w.release(name)
				m.release(name)
			},
			"wait": func(*rapid.T) {
				w.wait(2 * time.Minute)
				clear(m.freed)
			},
			"restart": func(*rapid.T) { w.state = w.reloaded() },
			"resize": func(t *rapid.T) {
				next := w.ranges("default=" + rapid.SampledFrom([]string{"100-105,107-111", "100-115", "104-109"}).Draw(t, "ports"))
				inUse := false
				for _, c := range m.claims {
					inUse = inUse || slices.ContainsFunc(c.Ports, func(p api.Port) bool { return m.ports.Without(next[0].Ports).Overlaps(p.Span()) })
				}
				if err := w.apply(api.Apply{Ranges: next}); (err != nil) != inUse {
					t.Fatalf("in use = %t, but the answer is %v", inUse, err)
				} else if err == nil {
					m.ports = next[0].Ports
				}
			},
			"": func(t *rapid.T) {
				claims, _ := w.state.FreezeClaims("").Next(100, api.ClaimFilter{})
				for _, c := range claims {
					if want := m.claims[c.Name]; c.UID != want.UID || numbers(c) != numbers(want) {
						t.Fatalf("the ledger has %+v, the model %+v", c, want)
					}
				}
				if len(claims) != len(m.claims) || !reflect.DeepEqual(w.state.Usage(""), w.reloaded().Usage("")) {
					t.Fatalf("the ledger has %d claims and usage %v; the model has %d claims", len(claims), w.state.Usage(""), len(m.claims))
				}
			},
		})
	})
}

// The ranges site and intranet have the same TCP numbers at two addresses, and game has them in UDP.
func TestNumbersAtTwoAddressesAgreeWithANaiveModel(t *testing.T) {
	type spot struct {
		in     string
		number api.HostPort
	}
	spotsOf := func(p api.Port) (all []spot) {
		in := []string{p.Range}
		if p.Protocol == api.TCP && !p.HostAddress.IsValid() {
			in = []string{"site", "intranet"}
		}
		for _, name := range in {
			for n := p.HostPort; n <= p.Span().Last; n++ {
				all = append(all, spot{name, n})
			}
		}
		return all
	}
	addresses := map[string]netip.Addr{"site": netip.MustParseAddr("10.0.0.1"), "intranet": netip.MustParseAddr("192.0.2.2")}
	names := rapid.SampledFrom([]string{"a", "b", "c", "d", "e", "f", "g"})
	kinds := rapid.SampledFrom([]string{
		"range=site", "range=intranet", "range=site,count=2", "range=intranet,count=3", "range=site,host=101", "range=intranet,host=101",
		"host=101", "host=102,count=2", "range=game,protocol=udp", "host=101,protocol=udp",
	})
	rapid.Check(t, func(t *rapid.T) {
		w, held := newWorld(t), map[spot]string{}
		w.define(`{"name":"site","ports":"100-103","protocol":"tcp","network":"10.0.0.0/24"}`, `{"name":"intranet","ports":"100-103","protocol":"tcp","network":"192.0.2.2/32"}`, `{"name":"game","ports":"100-103","protocol":"udp"}`)
		fits := func(p api.Port) bool {
			p.HostAddress = addresses[p.Range]
			if p.Protocol == api.UDP {
				p.Range = "game"
			}
			for n := api.HostPort(100); int(n)+p.Size() <= 104; n++ {
				try := p
				try.HostPort = cmp.Or(p.HostPort, n)
				if !slices.ContainsFunc(spotsOf(try), func(s spot) bool { return held[s] != "" }) {
					return true
				}
			}
			return false
		}
		t.Repeat(map[string]func(*rapid.T){
			"claim": func(t *rapid.T) {
				b := w.state.NewBatch(w.now)
				for _, name := range rapid.SliceOfNDistinct(names, 1, 4, rapid.ID).Draw(t, "batch") {
					var specs []string
					for i, kind := range rapid.SliceOfN(kinds, 1, 3).Draw(t, "ports") {
						specs = append(specs, fmt.Sprintf("p%d,%s", i, kind))
					}
					req := w.request(name, specs...)
					if _, live := w.state.Claim(name); live {
						continue
					}
					d := b.Claim(admin(), req, w.uid())
					if len(specs) == 1 && fits(req.Ports[0]) != (d.Err == nil) {
						t.Fatalf("%s: the answer is %v, with %v held", specs[0], d.Err, held)
					}
					for i, p := range d.Claim.Ports {
						if p.HostAddress != addresses[req.Ports[i].Range] {
							t.Fatalf("%s is at %s", specs[i], p.HostAddress)
						}
						for _, s := range spotsOf(p) {
							if held[s] != "" {
								t.Fatalf("%v was granted twice", s)
							}
							held[s] = name
						}
					}
				}
				w.commit(b.Conditions(), b.Parts()...)
			},
			"release": func(t *rapid.T) {
				name := names.Draw(t, "name")
				w.release(name)
				maps.DeleteFunc(held, func(_ spot, holder string) bool { return holder == name })
			},
			"restart": func(*rapid.T) { w.state = w.reloaded() },
			"": func(t *rapid.T) {
				used := map[string]int{}
				for s := range held {
					used[s.in]++
				}
				for _, u := range w.state.Usage("n1") {
					if u.Used != used[u.Range] {
						t.Fatalf("the ledger has %+v, the model %v", u, held)
					}
				}
			},
		})
	})
}
