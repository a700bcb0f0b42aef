package plan

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
)

const sharedRanges = `
sources:
  office: [10.1.0.0/24]
  home: {dns: home.example.net}
ranges:
- {name: game, ports: 27015, protocol: udp, allow: [any], deny: [home]}
- {name: console, ports: 27015, protocol: tcp, allow: [10.0.0.0/8], permit: [10.0.0.0/8, home]}
- {name: site, ports: 443, network: 192.0.2.1/32, allow: [any]}
- {name: intranet, ports: 443, network: 192.0.2.2/32, allow: [office]}
- {name: vpn, ports: 9004, network: 100.64.0.0/10, allow: [100.64.0.0/10], managedBy: docker}
`

func TestWhoReachesAPort(t *testing.T) {
	const rest = "- {name: rest, ports: other, managedBy: docker, permit: [office]}\n"
	pod := func(options string) string {
		return "apiVersion: v1\nkind: Pod\nmetadata: {name: p, annotations: {ports.berth.dev/x: '" + options + "'}}\nspec: {containers: [{name: c}]}"
	}
	job := func(options string) string {
		return fmt.Sprintf("job \"j\" {\ngroup \"g\" {\nmeta = {berth_port_x = %q}\nnetwork {\nmode = \"bridge\"\nport \"x\" {}\n}\n}\n}", options)
	}
	for _, c := range []struct {
		more, manifest string
		want           []string
	}{
		{"", `services: {a: {ports: ["27015:1/udp", "27015:2"]}}`, []string{"game: anyone but not home (once claimed)", "console: 10.0.0.0/8 (once claimed)"}},
		{"", `services: {a: {ports: ["9004:80"]}}`, []string{"vpn: 100.64.0.0/10 at 100.64.0.0/10; else anyone (unguarded)", "partly_guarded_port"}},
		{"", `services: {a: {ports: ["100.64.0.1:9004:80"]}}`, []string{"vpn: 100.64.0.0/10 (once claimed)"}},
		{"", `services: {a: {ports: ["10.0.0.1:9004:80"]}}`, []string{": anyone (unguarded)", "unguarded_port"}},
		{rest, `services: {a: {ports: ["9004:80", "81"]}}`, []string{"vpn: 100.64.0.0/10 at 100.64.0.0/10; this host only elsewhere (once claimed)", "rest: this host only"}},
		{rest, `services: {a: {ports: ["5432:5432", "80:80"], labels: [berth.allow.5432=office]}}`, []string{"rest: office (once claimed)", "rest: this host only"}},
		{rest, `services: {a: {ports: ["5432:5432"], labels: {berth.allow: home}}}`, []string{"rest: this host only", "sources_not_permitted"}},
		{"", pod("range=console,allow=office,allow=home"), []string{"console: office, home"}},
		{"", pod("range=console,allow=any"), []string{"console: this host only", "sources_not_permitted"}},
		{"", pod("range=game"), []string{"game: ", "port_outside_range"}},
		{"", job("range=console,allow=office"), []string{"console: office"}},
		{"", job("allow=office"), []string{": ", "sources_not_permitted"}},
		{"workloads: [{name: w, command: [sh], ports: ['a,range=site,host=443', 'b,range=intranet']}]", "", []string{"site: anyone at 192.0.2.1/32", "intranet: 10.1.0.0/24 at 192.0.2.2/32"}},
	} {
		file, err := config.Parse("berth.yaml", []byte(sharedRanges+c.more))
		if err != nil {
			t.Fatal(err)
		}
		set := FromConfig(file)
		if c.manifest != "" {
			reader, _ := manifest.NewReader(manifest.Options{})
			set = Gather(reader, []string{"-"}, nil, strings.NewReader(c.manifest))
		}
		report := Make(file.Ranges, set, file.Sources...)
		var got []string
		for _, w := range report.Workloads {
			for _, p := range w.Ports {
				got = append(got, p.Range+": "+p.Audience)
			}
		}
		for _, f := range report.Findings {
			got = append(got, string(f.Code))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s%s\ngot %q, want %q\n%v", c.more, c.manifest, got, c.want, report.Findings)
		}
	}
}
