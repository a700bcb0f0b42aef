package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestANameStandsForItsSources(t *testing.T) {
	f, err := Parse("f", []byte(`
ranges: [{name: a, ports: 1-9, allow: [office, 192.0.2.7, vpn], grantable: 2h, perSource: {flows: 8, packetsPerSecond: 100}}]
sources: {office: [10.1.0.0/24, "fd01::/64"], vpn: [10.8.0.0/16]}
`))
	if err != nil {
		t.Fatal(err)
	}
	r := f.Ranges[0]
	if got, want := fmt.Sprint(r.Allow, r.Grantable, r.PerSource), "[10.1.0.0/24 fd01::/64 192.0.2.7 10.8.0.0/16] 2h 8 flows and 100 packets a second"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestEveryFormOfSource(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "se.txt"), []byte("192.0.2.0/24\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	f, err := ParseIn(dir, "f", []byte(`
sources:
  Office: [10.1.0.0/24]
  home: {dns: Home.example.net.}
  cdn: {url: "https://cdn.example/ips", every: 2h}
  sweden: {file: se.txt}
  vpn: {interface: tailscale0}
ranges:
  - {name: game, ports: 27015, protocol: udp, allow: [any], deny: [cdn], exempt: [Office]}
  - {name: console, ports: 27015, protocol: tcp, allow: [home, vpn]}
  - {name: rest, ports: other, managedBy: docker, permit: [sweden]}
workloads: [{name: w, command: [x], ports: [{name: a, allow: [office]}, "b,allow=vpn", {name: c, allow: []}]}]
`))
	if err != nil {
		t.Fatal(err)
	}
	var got strings.Builder
	for _, s := range f.Sources {
		fmt.Fprintln(&got, s.Name, s.Origin(), s.Networks.Len())
	}
	for _, p := range f.Workloads[0].Ports {
		fmt.Fprint(&got, p.Allow)
	}
	if err := WriteRanges(&got, f.Ranges); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{
		"office list 1\nhome dns home.example.net 0\ncdn url https://cdn.example/ips 0\nsweden file se.txt 1\nvpn interface tailscale0 0\n[office][vpn][none]",
		"protocol: udp", "deny: [cdn]", "exempt: [10.1.0.0/24]", "allow: [home, vpn]", "ports: other", "permit: [sweden]",
	} {
		if !strings.Contains(got.String(), want) {
			t.Errorf("%q is not in:\n%s", want, &got)
		}
	}
}

func TestAGuessAtASourceIsShownTheWay(t *testing.T) {
	allow := func(item string) string { return "ranges: [{name: a, ports: 1, allow: [" + item + "]}]" }
	for text, want := range map[string]string{
		allow("tailscale0"):                   "{interface: tailscale0}",
		allow("wg0"):                          "{interface: wg0}",
		allow("{interface: wg0}"):             "use only its name here",
		allow("home.example.net"):             "{dns: home.example.net}",
		allow(`"https://cdn.example/ips"`):    `{url: "https://cdn.example/ips"}`,
		"sources: {a: home.example.net}":      "{dns: NAME}",
		"sources: {a: [home.example.net]}":    "{dns: home.example.net}",
		"sources: {a: {}}":                    "{dns: NAME}",
		"sources: {a: {dns: a.b, url: x}}":    "only one of",
		"sources: {a: {url: http://a.b/x}}":   "write https://",
		"sources: {a: {file: /etc/hostname}}": "no files beside",
		"sources: {a: [], A: []}":             "defined twice",
		`{ranges: [], workloads: [{name: w, command: [x], ports: ["a,allow=office"]}]}`: `source "office" is not`,
	} {
		if _, err := Parse("f", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}
