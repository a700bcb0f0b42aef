package config

import (
	"bytes"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

const sample = `x-office: &office {allow: [10.1.0.0/24, "fd00::/8"]}
ranges:
  - {name: game, ports: "7000 - 7099, 7300", allow: [ANY], cooldown: 0s, nodes: {pool: edge}}
  - <<: *office
    name: tools
    ports: [7100-7199]
    managedBy: Nomad
    open: claimed
    network: 10.9.0.0/16
    namespaces: [games]
services:
  - {name: arena, allowFrom: [lobby]}
workloads:
  - name: arena
    command: [./arena, 8]
    ports:
      - game,range=game,protocol=UDP
      - {name: http, host: "7150", alias: web}
    checks: [{type: HTTP, port: web, interval: 5s}]
    sidecar: {port: 21111, upstreams: ["db:5000", {service: cache, localPort: 5001}]}
`

func TestParse(t *testing.T) {
	f, err := Parse("berth.yaml", []byte(sample))
	if err != nil {
		t.Fatal(err)
	}
	w := f.Workloads[0]
	got := []any{f.Ranges[0].Ports.String(), f.Ranges[0].Audience(), f.Ranges[1].Audience(), f.Services,
		w.Source.String(), w.Count, w.Service, w.Command, w.Ports, w.Checks, *w.Sidecar}
	want := []any{"7000-7099,7300", "anyone", "10.1.0.0/24, fd00::/8", []api.ServicePolicy{{Name: "arena", AllowFrom: []string{"lobby"}}},
		"berth.yaml:14", 1, "arena", []string{"./arena", "8"},
		[]api.Port{
			{Name: "game", Range: "game", Protocol: api.UDP, Policy: api.PolicyDynamic},
			{Name: "http", Aliases: []string{"web"}, Protocol: api.TCP, Policy: api.PolicyFixed, HostPort: 7150},
		},
		[]Check{{Type: CheckHTTP, Port: "http", Path: "/", Interval: 5 * time.Second, Timeout: DefaultCheckTimeout}},
		Sidecar{Port: 21111, For: "http", Upstreams: []api.Upstream{{Service: "db", LocalPort: 5000}, {Service: "cache", LocalPort: 5001}}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

func TestMistakesNameTheirLine(t *testing.T) {
	const r = "ranges:\n- name: a\n  ports: 1-9\n"
	const w = "workloads:\n- name: a\n  command: [x]\n"
	for text, want := range map[string]string{
		"# nothing":                            "f: the file is empty",
		"range: []":                            `f:1: unknown key "range"; did you mean "ranges"?`,
		"ranges:":                              "f:1: ranges has no value",
		r + "  alow: [any]":                    `f:4: unknown key "alow"; did you mean "allow"?`,
		r + "  allow: []\n  allow: [any]":      `f:5: key "allow" is given twice`,
		r + "---\n" + r:                        "f:5: a second document",
		r + "  allow:\n  -\n":                  "f:5: an item of allow has no value",
		r + "  allow: any":                     "f:4: allow must be a list",
		r + "  allow:\n  - any\n  - 1.1.1.1/8": `f:6: 1.1.1.1/8 has host bits`,
		r + "  nodes:":                         "f:4: nodes has no value",
		r + "  guardTarget:":                   "f:4: guardTarget has no value",
		r + "  allow: [ofice]\nsources: {office: [10.1.0.0/24], vpn: [10.8.0.0/16]}": `f:4: source "ofice" is not an address, a CIDR, or a name under sources; did you mean "office"?`,
		r + "  allow: [10.1.0.O/24]\nsources: {office: [10.1.0.0/24]}":               `f:4: source "10.1.0.O/24" is not`,
		"sources: {10.1.0.O: [10.1.0.0/24]}":                                         `f:1: "10.1.0.O" cannot name sources`,
		"sources: {any: [10.1.0.0/24]}":                                              `f:1: "any" cannot name sources`,
		"sources:\n  a: [10.1.0.0/24]\n  b: [a]":                                     `f:3: "a" is not an address or a CIDR`,
		r + "  perSource: {flows: -1}":                                               "f:4: ",
		r + "  perSource: {flow: 1}":                                                 `f:4: unknown key "flow"; did you mean "flows"?`,
		r + "  grantable: true":                                                      `f:4: grantable: "true" is not a duration`,
		r + "  namespaces: []":                                                       "f:4: an empty namespaces",
		r + "  cooldown: 5":                                                          `f:4: cooldown: "5" is not a duration`,
		r + "- name: b\n  ports: 9-12":                                               `f:5: range "b" (9-12) overlaps range "a"`,
		"services: [{name: a}, {name: a}]":                                           `f:1: service "a" is listed twice`,
		w:                                                                            `f:2: workload "a" has no ports`,
		w + "  ports: [a,range=b]":                                                   "put quotes around a one-line port",
		w + "  ports:\n  - a\n  - name: A":                                           `f:6: port names "a" and "A"`,
		w + "  ports: [{name: a, range: }]":                                          "f:4: range has no value",
		w + "  ports: [{name: a, host: 0}]":                                          "f:4: host 0 is not between",
		w + "  ports: [a]\n  checks: [{type: tcp, port: b}]":                         `f:5: workload "a" has no TCP port named "b"`,
		w + "  ports: [a]\n  sidecar: {upstreams: [b:1, c:1]}":                       "f:5: upstreams \"b\" and \"c\" both ask",
		w + "  ports: ['a,protocol=udp']\n  sidecar: true":                           `f:5: workload "a" has no TCP port`,
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

// FuzzParse also checks that whatever is accepted is written back unchanged.
func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Add([]byte("ranges: []"))
	f.Add([]byte("ranges: [{name: a, ports: 1, guardTarget: true}]"))
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := Parse("f", data)
		if err != nil {
			return
		}
		var out bytes.Buffer
		if err := WriteRanges(&out, first.Ranges); err != nil {
			t.Fatal(err)
		}
		if second, err := Parse("f", out.Bytes()); err != nil || !reflect.DeepEqual(first.Ranges, second.Ranges) {
			t.Errorf("%s came back as %+v, %v", &out, second.Ranges, err)
		}
	})
}
