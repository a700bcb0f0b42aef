package kube

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

func TestAgonesRangesAreChecked(t *testing.T) {
	rs := ports.Ranges{
		{Name: "arena", Ports: api.Spans{{First: 1, Last: 9}}, ManagedBy: api.ManagedByAgones},
		{Name: "own", Ports: api.Spans{{First: 10, Last: 19}}, ManagedBy: api.ManagedByBerth},
		{Name: "private", Ports: api.Spans{{First: 20, Last: 29}}, ManagedBy: api.ManagedByAgones, Namespaces: []string{"owner"}},
	}
	for port, want := range map[GameServerPort]string{
		{Range: "arena"}:                     "allowed",
		{PortPolicy: "None"}:                 "allowed",
		{Range: "default"}:                   "allowed: Berth has no range",
		{Range: "aerna"}:                     `there is no range "aerna"; namespace games may use: arena`,
		{Range: "own"}:                       "berth picks the numbers",
		{Range: "private"}:                   `range "private" (20-29) is not for namespace games`,
		{PortPolicy: "Static", HostPort: 20}: "hostPort 20: range",
	} {
		warning, err := GameServer{Ports: []GameServerPort{port}}.Check(rs, "games")
		got := "allowed: " + warning
		if err != nil {
			got = strings.TrimPrefix(err.Error(), `port "port0": `)
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%+v: %s", port, got)
		}
	}
}

func studioRanges() ports.Ranges {
	return ports.Ranges{
		{Name: "game", Ports: api.Spans{{First: 7000, Last: 7099}}, ManagedBy: api.ManagedByAgones, Allow: []api.Source{api.AnySource}},
		{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}, ManagedBy: api.ManagedByAgones, Allow: []api.Source{"10.1.0.0/24"}},
		{Name: "ops", Ports: api.Spans{{First: 7200, Last: 7299}}, ManagedBy: api.ManagedByAgones, Allow: []api.Source{"10.2.0.0/24"}},
		{Name: "own", Ports: api.Spans{{First: 9000, Last: 9099}}, ManagedBy: api.ManagedByBerth},
	}
}

func TestANumberOfAnotherRangeGetsTheSourcesOfBoth(t *testing.T) {
	for _, c := range []struct {
		entry  GameServerPort
		number api.HostPort
		want   string
	}{
		{GameServerPort{Range: "tools"}, 7100, "[] false"},
		{GameServerPort{Range: "tools"}, 7050, "[10.1.0.0/24] true"},
		{GameServerPort{Range: "game"}, 7150, "[10.1.0.0/24] true"},
		{GameServerPort{Range: "ops"}, 7150, "[none] true"},
		{GameServerPort{Range: "tools"}, 6000, "[] true"},
		{GameServerPort{Range: "default", PortPolicy: "Static"}, 7050, "[] false"},
	} {
		got, wrong := c.entry.Confine(studioRanges(), api.Port{HostPort: c.number, Protocol: api.TCP})
		if text := fmt.Sprint(got.Allow, wrong != nil); text != c.want {
			t.Errorf("%d in %s: %s (%v), want %s", c.number, c.entry.Range, text, wrong, c.want)
		}
	}
}

func TestAgonesRangesAreCompared(t *testing.T) {
	for want, edit := range map[string]func(AgonesRanges){
		"map[]":                                func(AgonesRanges) {},
		`map[tools:range "tools" is 7050-7199`: func(a AgonesRanges) { a["tools"] = api.Span{First: 7050, Last: 7199} },
		`map[ops:the running Agones has no range`: func(a AgonesRanges) { delete(a, "ops") },
		`"voice" (6000-6009) that Berth lacks`:    func(a AgonesRanges) { a["voice"] = api.Span{First: 6000, Last: 6009} },
		`map[own:the running Agones picks`:        func(a AgonesRanges) { a["default"] = api.Span{First: 8000, Last: 9000} },
	} {
		theirs := AgonesRanges{"default": {First: 8000, Last: 8999}, "game": {First: 7000, Last: 7099}, "tools": {First: 7100, Last: 7199}, "ops": {First: 7200, Last: 7299}}
		edit(theirs)
		if got := fmt.Sprint(theirs.Compare(studioRanges())); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
