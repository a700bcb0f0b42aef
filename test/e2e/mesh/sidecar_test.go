//go:build e2e && linux

package mesh_test

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

const ownRanges = `ranges:
  - {name: default, ports: 8000-8099, allow: [any]}
  - {name: sidecar, ports: 21000-21255, allow: [10.1.0.0/24]}
  - {name: spare, ports: 22000-22009, allow: [10.1.0.0/24]}
`

const ownJob = `job "tally" {
  group "count-api" {
    network {
      port "web" { to = 9001 }
    }
    service {
      name = "counting"
      port = "9001"
      connect {
        sidecar_service {}
      }
    }
  }
  group "dashboard" {
    network {
      port "http" { static = 9002 }
    }
    service {
      name = "dashboard"
      port = "http"
      connect {
        sidecar_service {
          port = "21111"
          proxy {
            upstreams {
              destination_name = "counting"
              local_bind_port  = 5000
            }
          }
        }
      }
    }
  }
}
`

// site is a server with TLS and tokens, two nodes with agents and firewalls, a
// neighbour in the sidecar range's network, and an outsider.
type site struct {
	*testing.T
	folder
	berth, self                string
	server                     *lab.Process
	control, n1, n2, near, far *lab.Host
}

func newSite(t *testing.T, ranges string) *site {
	s := &site{T: t, folder: newFolder(t), berth: lab.Build(t, "./cmd/berth"), self: must(os.Executable())}
	network := lab.NewNetwork(t)
	host := func(name string, addresses ...string) *lab.Host {
		h := lab.NewHost(t, name)
		network.Join(h, addresses...)
		h.Env = append(h.Env, "BERTH_SERVER=https://10.1.0.10:4780", "BERTH_CA_FILE="+s.path("ca.pem"), "BERTH_TOKEN_FILE="+s.path("admin"))
		return h
	}
	s.control, s.near, s.far = host("control", "10.1.0.10/24"), host("near", "10.1.0.3/24"), host("far", "10.2.0.3/24")
	s.n1, s.n2 = host("n1", "10.1.0.1/24", "10.2.0.1/24"), host("n2", "10.1.0.2/24")
	s.far.Route("10.1.0.0/24", "10.2.0.1")
	s.control.Run(s.berth, "tls", "init", "--dir", string(s.folder), "--host", "10.1.0.10")
	s.startServer()
	s.apply(ranges)
	for i, node := range []*lab.Host{s.n1, s.n2} {
		node.Start(s.berth, "agent", "--node", node.Name, "--address", fmt.Sprint("10.1.0.", i+1), "--data", s.path(node.Name),
			"--relay-listen", "unix://"+s.path(node.Name+".sock"), "--metrics-listen", "127.0.0.1:9100").Await("agent ready")
	}
	return s
}

func (s *site) startServer() {
	s.server = s.control.Start(s.berth, "server", "--data", s.path("data"), "--token-file", s.path("admin"), "--dns-listen", "off",
		"--listen", "0.0.0.0:4780", "--xds-listen", "0.0.0.0:4781", "--tls-cert", s.path("server.pem"), "--tls-key", s.path("server-key.pem"))
	lab.Eventually(s, "the server", func() error {
		_, err := s.control.Output(s.berth, "ranges")
		return err
	})
}

func (s *site) apply(text string) { s.control.Run(s.berth, "apply", "-f", s.write("berth.yaml", text)) }

// run starts a stand-in with a token that may claim only this service.
func (s *site) run(on *lab.Host, name, service, program string, flags ...string) *lab.Process {
	token := s.write(name+".token", s.control.Run(s.berth, "token", "create", name, "--role", "workload", "--service", service))
	p := on.Start(s.berth, append(append([]string{"run", "--name", name, "--token-file", token}, flags...), "--", s.self, program)...)
	p.Await("listening on")
	return p
}

func (s *site) port(claim, name string) int {
	var claims api.List[api.Claim]
	if err := json.Unmarshal([]byte(s.control.Run(s.berth, "claims", "-o", "json")), &claims); err != nil {
		s.Fatal(err)
	}
	for _, c := range claims.Items {
		if p, ok := c.Port(name); ok && c.Name == claim {
			return int(p.HostPort)
		}
	}
	s.Fatalf("claim %s has no port %s", claim, name)
	return 0
}

func (s *site) awaitCount(from *lab.Host, address string) {
	s.Helper()
	lab.Eventually(s, "a count from "+address, func() error {
		text, err := get(from.Transport(), "http://"+address)
		if err == nil && text != "count" {
			err = fmt.Errorf("got %q", text)
		}
		return err
	})
}

func (s *site) expectDropped(from *lab.Host, address string) {
	s.Helper()
	_, err := get(from.Transport(), "http://"+address)
	if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() {
		s.Errorf("%s to %s: got %v, want the packets dropped", from.Name, address, err)
	}
}

func TestCountDash(t *testing.T) {
	t.Parallel()
	t.Run("the reported job", func(t *testing.T) {
		t.Parallel()
		countDash(t, string(must(os.ReadFile(lab.Shared(t, "cases/berth.yaml")))), lab.Shared(t, "cases/count-dash.nomad.hcl"))
	})
	t.Run("a job with a mapped port", func(t *testing.T) {
		t.Parallel()
		countDash(t, ownRanges, newFolder(t).write("job.hcl", ownJob))
	})
}

func countDash(t *testing.T, ranges, job string) {
	s := newSite(t, ranges+"services: [{name: counting, allowFrom: [dashboard]}]\n")
	counting := s.run(s.n1, "counting", "counting", "counting", "--from", job, "--workload", "count-api")
	s.run(s.n2, "dashboard", "dashboard", "dashboard", "--from", job, "--workload", "dashboard")
	s.awaitCount(s.near, "10.1.0.2:9002")

	port := s.port("counting", "connect-proxy-counting")
	if asked := s.port("dashboard", "connect-proxy-dashboard"); asked != 21111 || port < 21000 || port > 21255 {
		t.Errorf("the sidecars have the ports %d and %d", asked, port)
	}
	sidecar := fmt.Sprint("10.1.0.1:", port)
	anonymous := s.near.Transport()
	anonymous.TLSClientConfig = &tls.Config{InsecureSkipVerify: true}
	for _, address := range []string{sidecar, "10.1.0.2:21111"} {
		lab.Eventually(t, "a caller without a certificate to be told so", func() error {
			if _, err := get(anonymous, "https://"+address); !strings.Contains(fmt.Sprint(err), "certificate required") {
				return fmt.Errorf("got %w", err)
			}
			return nil
		})
	}
	s.expectDropped(s.far, sidecar)

	s.run(s.n2, "other", "other", "counting", "--port", "http", "--sidecar", "--upstream", "counting:5001")
	if text, err := get(s.n2.Transport(), "http://127.0.0.1:5001"); err == nil {
		t.Errorf("a service that is not allowed got %q", text)
	}
	counting.Await("service/other is not in the service's allowFrom")
	behind := s.port("other", "http")
	s.awaitCount(s.n2, fmt.Sprint("127.0.0.1:", behind))
	s.expectDropped(s.near, fmt.Sprint("10.1.0.2:", behind))
	if listed := s.control.Run(s.berth, "services", "other", "-o", "json"); strings.Contains(listed, `"http"`) || !strings.Contains(listed, "connect-proxy-other") {
		t.Errorf("discovery has %s", listed)
	}
	if metrics := must(get(s.n2.Transport(), "http://127.0.0.1:9100/metrics")); !strings.Contains(metrics, `berth_relay_streams{server="10.1.0.10:4781"} 2`) {
		t.Errorf("the two sidecars' streams do not pass through the agent's relay:\n%s", metrics)
	}

	s.server.Kill()
	for range 50 {
		if text, err := get(s.near.Transport(), "http://10.1.0.2:9002"); text != "count" {
			t.Fatalf("with no server: got %q, %v", text, err)
		}
	}
	s.startServer()
	s.apply(ranges + "services: [{name: counting, allowFrom: [dashboard, other]}]\n")
	s.awaitCount(s.n2, "127.0.0.1:5001")
}

func TestASidecarGetsThePortAskedForOrARefusal(t *testing.T) {
	t.Parallel()
	s := newSite(t, ownRanges)
	first := s.run(s.n1, "a", "a", "counting", "--port", "http,expose=true", "--sidecar", "--sidecar-port", "21200")
	s.awaitCount(s.near, fmt.Sprint("10.1.0.1:", s.port("a", "http")))
	s.run(s.n1, "b", "b", "counting", "--port", "http", "--sidecar", "--sidecar-range", "spare")
	if a, b := s.port("a", "connect-proxy-a"), s.port("b", "connect-proxy-b"); a != 21200 || b < 22000 || b > 22009 {
		t.Errorf("the sidecars have the ports %d and %d", a, b)
	}
	again := []string{"run", "--name", "c", "--port", "http", "--sidecar", "--sidecar-port", "21200", "--", "true"}
	if _, err := s.n1.Output(s.berth, again...); !strings.Contains(fmt.Sprint(err), `"a"`) {
		t.Errorf("asking for a port that is taken: %v", err)
	}
	first.Stop()
	// Without the agent's relay, a sidecar finds the servers itself.
	_ = os.Remove(s.path("n1.sock"))
	s.n1.Run(s.berth, again...)
}

func TestBerthUpRunsTheFilesSidecars(t *testing.T) {
	t.Parallel()
	host, dir := lab.NewHost(t, "laptop"), newFolder(t)
	file := dir.write("berth.yaml", ownRanges+fmt.Sprintf(`
services: [{name: counting, allowFrom: [dashboard]}]
workloads:
  - {name: counting, count: 2, command: [%[1]q, counting], ports: [{name: http}], checks: [{type: tcp}], sidecar: true}
  - {name: dashboard, command: [sleep, "600"], ports: [{name: http}], sidecar: {port: 21111, upstreams: ["counting:5000"]}}
`, must(os.Executable())))
	up := host.Start(lab.Build(t, "./cmd/berth"), "up", "--firewall=false", "-f", file, "--data", dir.path("data"), "--xds-listen", "off")
	up.Await(`connect-proxy-dashboard +127.0.0.1:21111`)
	(&site{T: t}).awaitCount(host, "127.0.0.1:5000")
	if status := up.Stop(); status != 0 {
		t.Errorf("berth up ended with status %d", status)
	}
}
