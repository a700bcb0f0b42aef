//go:build e2e && linux

package grow_test

import (
	"strings"
	"testing"
)

func TestTheFirstHostStoresOnlyWhatItsFileHasEdited(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(2, "")
	first, second := hosts[0], hosts[1]
	second.write("more.yaml", `sources: {team: [10.2.0.0/24]}
ranges: [{name: db, ports: 5432, allow: [team]}, {name: tools, ports: 7100-7199, allow: [10.1.0.2]}]`)
	second.run("berth apply -f more.yaml")
	has := func(want ...string) {
		t.Helper()
		out := second.run("berth ranges; berth sources")
		for _, text := range append(want, "5432", "10.1.0.2", "team") {
			if absent, negated := strings.CutPrefix(text, "no "); strings.Contains(out, absent) == negated {
				t.Fatalf("want %s in:\n%s", text, out)
			}
		}
	}
	file := s.examples["# berth.yaml"]
	first.write("berth.yaml", "sources: {lab: [10.3.0.0/24]}\n"+strings.Replace(file, "ranges:\n", "ranges:\n  - {name: extra, ports: 9100, allow: [lab]}\n", 1))
	first.run("berth reload")
	has("9100", "lab")

	// An edit while it is stopped counts at its start.
	first.berth.Stop()
	first.write("berth.yaml", strings.Replace(file, "27099", "27199", 1))
	first.up("berth up -f berth.yaml")
	first.games()
	first.await("berth ranges", "27199")
	has("no 9100", "no lab")
}
