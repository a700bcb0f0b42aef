package plan

import (
	"strings"
	"testing"

	"github.com/berth/berth/internal/manifest"
)

// service returns a Compose file whose service "s" has body from line 4 on. A semicolon there ends a line.
func service(body string) string {
	return "services:\n  s:\n    image: x\n    " + strings.ReplaceAll(body, ";", "\n    ") + "\n"
}

func TestCompose(t *testing.T) {
	run(t, []scenario{
		{"the short syntax", service(`ports:;- 7001:80;- "7002:53/udp";- 5432:5432`),
			[]string{"s x1 | port0 tcp fixed 7001 to:80 in:game | port1 udp fixed 7002 to:53 in:game | port2 tcp fixed 5432 to:5432", "7 warning unguarded_port"}},
		{"the long syntax", service(`ports:;- {name: web, target: 80, published: 7001, mode: host};- {name: a b, target: "53", published: "53", protocol: udp}`),
			[]string{"s x1 | web tcp fixed 7001 to:80 in:game | port1 udp fixed 53 to:53", "6 warning unguarded_port"}},
		{"a span is one block", service(`ports: ["7000-7004:98-102/udp", "7005:103/udp"]`),
			[]string{"s x1 | port0 udp fixed 7000 to:98 in:game | port1 udp fixed 7005 to:103 in:game"}},
		{"a block over a range's edge", service(`ports: ["7008-7011:1-4"]`), []string{"s x0 | port0 tcp fixed 7008 to:1", "4 error port_outside_range"}},
		{"Docker picks from a span", service(`ports: ["7000-7003:80"]`), []string{"s x4 | port0 tcp dynamic to:80 in:game"}},
		{"or an ephemeral port", service(`ports: [80]`), []string{"s | port0 tcp dynamic to:80", "4 warning unguarded_port"}},
		{"loopback needs no guard", service(`ports: ["127.0.0.1:5432:5432", "[::1]:5433:5432", "127.0.0.1::80"]`),
			[]string{"s x1 | port0 tcp fixed 5432 to:5432 | port1 tcp fixed 5433 to:5432 | port2 tcp dynamic to:80"}},
		{"one number on two addresses", service(`ports: ["10.0.0.1:7000:80", "10.0.0.2:7000:81"]`),
			[]string{"s x1 | port0 tcp fixed 7000 to:80 in:game | port1 tcp fixed 7000 to:81 in:game"}},
		{"and on every address", service(`ports: ["10.0.0.1:7000:80", "0.0.0.0:7000:81"]`),
			[]string{"s x0 | port0 tcp fixed 7000 to:80 in:game | port1 tcp fixed 7000 to:81 in:game", "4 error self_collision"}},
		{"one port in both IP families", service(`ports: ["0.0.0.0:7000:80", "[::]:7000:80"]`), []string{"s x1 | port0 tcp fixed 7000 to:80 in:game"}},
		{"a key that is nearly ports", service(`port: ["7000:80"]`), []string{"4 warning not_read"}},
		{"replicas need numbers of their own", service(`deploy: {replicas: 2};ports: ["7000:80"]`), []string{"s x1 | port0 tcp fixed 7000 to:80 in:game", "2 warning cannot_share_node"}},
		{"which a span has", service(`scale: 2;ports: ["7000-7001:80"]`), []string{"s x2 | port0 tcp dynamic to:80 in:game"}},
		{"expose opens no host port", service(`expose: [80, 53/udp];ports: ["7000:80"]`), []string{"s x1 | port0 tcp fixed 7000 to:80 in:game | port2 udp none to:53"}},
		{"except on the host's network", service(`network_mode: host;expose: [7001];ports: ["80:7002"]`),
			[]string{"s x1 | port0 tcp fixed 7002 to:7002 in:game | port1 tcp fixed 7001 to:7001 in:game", "6 warning misplaced_option"}},
		{"where undeclared ports are unknown", service(`network_mode: host`), []string{"2 warning not_read"}},
		{"another container's network", service(`network_mode: service:vpn;ports: ["7000:80"]`), []string{"s x1 | port0 tcp fixed 7000 to:80 in:game", "5 warning platform_rejects"}},
		{"SCTP is left out aloud", service(`ports: ["7000:80/sctp"]`), []string{"4 warning unsupported_protocol"}},
		{"variables with defaults", service(`ports: ["${BIND:-}${A:-${B:-7001}}:80"]`), []string{"s x1 | port0 tcp fixed 7001 to:80 in:game"}},
		{"a variable that is not set", service(`ports:;- ${A}:80;- {target: 81, published: "${B:?}"};- 7000:82`),
			[]string{"s x1 | port0 tcp fixed 7000 to:82 in:game", "5 warning not_read", "6 warning not_read"}},
		{"does no harm elsewhere", service(`environment: {P: "${PASSWORD:?}"};volumes: ["${DATA}:/data"];env_file: absent;profiles: [debug];ports: ["7000:80"]`),
			[]string{"s x1 | port0 tcp fixed 7000 to:80 in:game"}},
		{"anchors, extends and override", `x-base: &base {image: x, ports: ["7000:80"]}
services:
  a: {<<: *base}
  b: {extends: a, ports: ["7001:81"]}
  c: {extends: {service: a}, ports: !override ["7002:82"]}`,
			[]string{"a x1 | port0 tcp fixed 7000 to:80 in:game", "b x1 | port0 tcp fixed 7000 to:80 in:game | port1 tcp fixed 7001 to:81 in:game",
				"c x1 | port0 tcp fixed 7002 to:82 in:game", "1 warning cannot_share_node"}},
		{"a file that is not there", service(`extends: {file: absent.yaml, service: base};ports: ["7000:80"]`), []string{"s x1 | port0 tcp fixed 7000 to:80 in:game", "4 warning not_read"}},
		{"JSON", `{"services": {"s": {"image": "x", "ports": [{"target": 80, "published": "7000"}]}}}`, []string{"s x1 | port0 tcp fixed 7000 to:80 in:game"}},
		{"the format before services", "web:\n  image: x\n  ports: ['80:80']", []string{"3 warning not_read"}},
		{"another program's services", "replicas: 1\nservices: {web: {ports: [{port: 80}]}}", nil},
	})
}

func TestComposeMistakesAreRefusedAtTheirLine(t *testing.T) {
	for body, want := range map[string]string{
		`ports:;- 7000:80;- 70000:80`:                         `f:6: port "70000:80"`,
		`ports:;- {published: 7000}`:                          `f:5: target "" is not a port`,
		`ports:;- {target: 80, pubished: 7000}`:               `f:5: unknown key "pubished"`,
		`ports:;- {target: 80, published: high}`:              `f:5: published "high" is not a port`,
		`ports:;- {target: 80, host_ip: nowhere}`:             `f:5: host_ip "nowhere"`,
		`ports: 7000:80`:                                      "f:4: ports must be a list",
		`ports: ["${A:80"]`:                                   "f:4: Invalid template",
		`extends: absent`:                                     "not a valid Compose file",
		`ports: [1-60000, 1-60000/udp, 2-60000, 2-60000/udp]`: "f:4: the file has more than 200000 ports",
	} {
		if _, err := manifest.Read("f", []byte(service(body)), manifest.Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", body, err, want)
		}
	}
}
