package api_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"github.com/berth/berth/api"
)

func wantRefusal(t *testing.T, err error, code api.Code, field, text string) {
	t.Helper()
	e, ok := errors.AsType[*api.Error](err)
	if !ok || e.Code != code || e.Field != field || !strings.Contains(e.Detail, text) {
		t.Errorf("got %#v, want code %s at %q with %q", err, code, field, text)
	}
}

func TestParseSpans(t *testing.T) {
	for text, want := range map[string]string{
		"7000-7099":            "7000-7099",
		" 7300 - 7399 , 7000 ": "7000,7300-7399",
		"7000-7049,7050-7099":  "7000-7099",
		"1-65535":              "1-65535",
		"7099-7000":            "reversed; write 7000-7099",
		"0-10":                 "out of bounds",
		"65535-65536":          "out of bounds",
		"7000-7099,7099-7100":  "overlap",
		"7000-":                "not a port or a span",
		"7000,":                "not a port or a span",
		"99999999999999999999": "not a port or a span",
	} {
		spans, err := api.ParseSpans(text)
		if err == nil && spans.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("ParseSpans(%q) = %v, %v; want %s", text, spans, err, want)
		}
	}
}

func TestSpansAgreeWithSetsOfNumbers(t *testing.T) {
	span := rapid.Custom(func(t *rapid.T) api.Span {
		first := rapid.IntRange(1, 40).Draw(t, "first")
		return api.Span{First: api.HostPort(first), Last: api.HostPort(first + rapid.IntRange(0, 8).Draw(t, "more"))}
	})
	rapid.Check(t, func(t *rapid.T) {
		rawA, rawB := rapid.SliceOf(span).Draw(t, "a"), rapid.SliceOf(span).Draw(t, "b")
		a, b := api.MergeSpans(rawA...), api.MergeSpans(rawB...)
		for p := api.HostPort(1); p < 50; p++ {
			has := func(s api.Span) bool { return s.First <= p && p <= s.Last }
			inA, inB := slices.ContainsFunc(rawA, has), slices.ContainsFunc(rawB, has)
			if a.Contains(p) != inA || a.Without(b).Contains(p) != (inA && !inB) || a.Intersect(b).Contains(p) != (inA && inB) {
				t.Fatalf("wrong at %d: a=%s b=%s without=%s both=%s", p, a, b, a.Without(b), a.Intersect(b))
			}
		}
	})
}

func TestRangesAreRefusedWithThePlace(t *testing.T) {
	for _, tc := range []struct {
		ranges      string
		code        api.Code
		field, text string
	}{
		{`[{"name":"a","ports":"7000-7099"},{"name":"b","ports":"7099-7199"}]`, api.CodeRangeOverlap, "ranges[1].ports", `overlaps range "a" (7000-7099) at 7099`},
		{`[{"name":"a","ports":"1,9000"},{"name":"b","ports":"2-10000"}]`, api.CodeRangeOverlap, "ranges[1].ports", "at 9000"},
		{`[{"name":"a","ports":1},{"name":"a","ports":2}]`, api.CodeInvalid, "ranges[1].name", "defined twice"},
		{`[{"name":"a"}]`, api.CodeInvalid, "ranges[0].ports", "missing"},
		{`[{"name":"a b","ports":1}]`, api.CodeInvalid, "ranges[0].name", "contains ' '"},
		{`[{"name":"a","ports":1,"allow":["any","10.1.0"]}]`, api.CodeInvalid, "ranges[0].allow[1]", "not an address"},
		{`[{"name":"a","ports":1,"deny":["home.example.net"]}]`, api.CodeInvalid, "ranges[0].deny[0]", "{dns: home.example.net}"},
		{`[{"name":"a","ports":1,"exempt":["https://cdn.example/ips"]}]`, api.CodeInvalid, "ranges[0].exempt[0]", "{url: "},
		{`[{"name":"a","ports":"other"}]`, api.CodeInvalid, "ranges[0].ports", "managedBy: docker"},
		{`[{"name":"a","ports":"1-9","protocol":"udp"},{"name":"b","ports":2,"protocol":"tcp"},{"name":"c","ports":5}]`, api.CodeRangeOverlap, "ranges[2].ports", "at 5"},
		{`[{"name":"a","ports":1,"network":"10.0.0.0/8"},{"name":"b","ports":1,"network":"10.1.0.0/16"}]`, api.CodeRangeOverlap, "ranges[1].ports", "a network of its own"},
		{`[{"name":"a","ports":1,"allow":["10.1.0.5/8"]}]`, api.CodeInvalid, "ranges[0].allow[0]", "write 10.0.0.0/8 for the network or 10.1.0.5/32"},
		{`[{"name":"a","ports":1,"cooldown":"-1s"}]`, api.CodeInvalid, "ranges[0].cooldown", "negative"},
		{`[{"name":"a","ports":1,"open":"never"}]`, api.CodeInvalid, "ranges[0].open", "claimed or always"},
		{`[{"name":"a","ports":1,"network":"10.0.0.1/8"}]`, api.CodeInvalid, "ranges[0].network", "host bits"},
	} {
		var ranges []api.Range
		if err := json.Unmarshal([]byte(tc.ranges), &ranges); err != nil {
			t.Fatal(err)
		}
		_, err := api.NormalizeRanges(ranges)
		wantRefusal(t, err, tc.code, tc.field, tc.text)
	}
}

func TestRangeDefaults(t *testing.T) {
	for manager, want := range map[api.Manager]api.Open{"": api.OpenClaimed, "Agones": api.OpenAlways} {
		r, err := api.Range{Name: "a", Ports: api.Spans{{First: 1, Last: 2}}, ManagedBy: manager}.Normalize()
		if err != nil || r.Open != want || r.Cooldown.String() != "1m" || r.Audience() != "this host only" {
			t.Errorf("managedBy %q gave %+v, %v", manager, r, err)
		}
	}
}

func TestClaimsAreRefusedWithThePlace(t *testing.T) {
	for _, tc := range [][3]string{
		{`"ports":[]`, "ports", "at least one"},
		{`"ports":[{"name":"a"},{"name":"a"}]`, "ports[1].name", "used twice"},
		{`"ports":[{"name":"a-b"},{"name":"x","aliases":["A.b"]}]`, "ports[1].name", "both be BERTH_PORT_A_B"},
		{`"ports":[{"name":"a","protocol":"sctp"}]`, "ports[0].protocol", "not tcp, udp"},
		{`"ports":[{"name":"a","hostPort":70000}]`, "ports[0].hostPort", "out of bounds"},
		{`"ports":[{"name":"a","hostPort":65530,"count":7}]`, "ports[0].hostPort", "runs past"},
		{`"ports":[{"name":"a","policy":"none"}]`, "ports[0].targetPort", "needs a targetPort"},
		{`"ports":[{"name":"a"}],"managedBy":"agones"`, "ports[0].hostPort", "give a hostPort"},
		{`"ports":[{"name":"a"}],"ttl":"1ms"`, "ttl", "below"},
		{`"ports":[{"name":"a"}],"targetAddress":"127.0.0.1"`, "targetAddress", "loopback"},
		{`"ports":[{"name":"a"}],"targetAddress":"::ffff:127.0.0.1"`, "targetAddress", "loopback"},
		{`"ports":[{"name":"a"}],"targetAddress":"169.254.1.1"`, "targetAddress", "link-local"},
		{`"ports":[{"name":"a"}],"targetAddress":"fe80::1"`, "targetAddress", "link-local"},
		{`"ports":[{"name":"a"}],"targetAddress":"224.0.0.1"`, "targetAddress", "multicast"},
		{`"ports":[{"name":"a"}],"targetAddress":"0.0.0.0"`, "targetAddress", "unspecified"},
		{`"ports":[{"name":"a"}],"service":"s","mesh":{"port":"a"}`, "ports", "sidecar"},
	} {
		var c api.Claim
		if err := json.Unmarshal([]byte(`{"name":"c","node":"n",`+tc[0]+`}`), &c); err != nil {
			t.Fatal(err)
		}
		_, err := c.Normalize()
		wantRefusal(t, err, api.CodeInvalid, tc[1], tc[2])
	}
}

func TestParsePort(t *testing.T) {
	got, err := api.ParsePort("rtp, range=media, Protocol=UDP,count=10,alias=a,alias=b,host=5000,target=6000,expose")
	want := api.Port{Name: "rtp", Range: "media", Protocol: api.UDP, Count: 10, Aliases: []string{"a", "b"}, HostPort: 5000, TargetPort: 6000, Expose: true}
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{})); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
	for spec, text := range map[string]string{
		"range=game": "must start with a name", "a,rang=x": `unknown key "rang"`, "a,host=0": "from 1 to 65535",
		"a,range=x,range=y": "given twice", "a,range=": "name is missing", "a,expose=maybe": "true or false", "": "name is missing",
	} {
		if _, err := api.ParsePort(spec); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("ParsePort(%q): got %v, want %q", spec, err, text)
		}
	}
}

func TestOnlyAnObservedPortAtEveryAddressHasAFamily(t *testing.T) {
	for want, c := range map[string]api.Claim{
		"":                        {ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 80, Family: api.IPv6}}},
		"is not IPv4 or IPv6":     {ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 80, Family: "6"}}},
		"without a hostAddress":   {ManagedBy: api.ManagedByDocker, Ports: []api.Port{{HostPort: 80, Family: api.IPv6, HostAddress: netip.IPv6Loopback()}}},
		"is for a fixed hostPort": {ManagedBy: api.ManagedByDocker, Ports: []api.Port{{Policy: api.PolicyNone, TargetPort: 80, Family: api.IPv6}}},
		"only an observed claim":  {Ports: []api.Port{{HostPort: 80, Family: api.IPv6}}},
	} {
		c.Name, c.Node = "c", "n1"
		if _, err := c.Normalize(); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
