//go:build e2e && linux

package mesh_test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

// BenchmarkTargetRelayStreams reports by how much the resident memory of a
// berth relay process grows for each of 2,000 streams. Each stream has a
// connection of its own and opens with 20 KB, as an Envoy's does; they arrive
// in batches of 100, and go over TLS to three stand-ins for Consul.
func BenchmarkTargetRelayStreams(b *testing.B) {
	const streams = 2000
	rig, proxies := newRelayRig(b), &relaytest.Proxies{Extensions: 170}
	relay, address := rig.relay(rig.consuls(streams))
	resident := func() float64 {
		status := must(os.ReadFile(fmt.Sprintf("/proc/%d/status", relay.PID())))
		return number(`VmRSS:\s+(\d+) kB`, string(status)) * 1024
	}
	before := resident()
	for range streams / 100 {
		proxies.Start(b, address, 100)
		lab.Eventually(b, "every proxy's configuration", proxies.AllConfigured)
	}
	b.ReportMetric((resident()-before)/streams/1000, "KB/stream")
}

func number(pattern, text string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if match == nil {
		panic(fmt.Sprintf("no %s in %s", pattern, text))
	}
	return must(strconv.ParseFloat(match[1], 64))
}

// BenchmarkTargetSidecarHops sends traffic through two berth run processes with
// sidecars, and through two haproxy processes in TCP mode. Both pairs use mutual
// TLS 1.3 with P-256 certificates and AES-128-GCM, in one network namespace, with
// default threads. Requests are wrk's, on 32 kept-alive connections to a third
// haproxy; throughput is one iperf3 stream. The pairs take turns for three
// rounds of two seconds, and the medians are compared.
func BenchmarkTargetSidecarHops(b *testing.B) {
	h, dir, berth := lab.NewHost(b, "bench"), newFolder(b), lab.Build(b, "./cmd/berth")
	haproxy, wrk, iperf := lab.Peer(b, "haproxy"), lab.Peer(b, "wrk"), lab.Peer(b, "iperf3")
	h.Start(berth, "up", "--firewall=false", "--data", dir.path("data"), "--address", "127.0.0.1").Await("Berth is up")
	run := func(service, port string, rest ...string) {
		h.Start(berth, append([]string{"run", "--service", service, "--port", port, "--sidecar"}, rest...)...).Await("claimed")
	}
	run("web", "http,host=9000", "--", haproxy, "-f", dir.write("web.cfg", haproxyDefaults+"frontend web\n mode http\n bind 127.0.0.1:9000\n http-request return status 200 content-type text/plain string ok\n"))
	run("bulk", "data,host=9001", "--", iperf, "--server", "--port", "9001")
	run("caller", "unused", "--upstream", "web:5000", "--upstream", "bulk:5001", "--", "sleep", "600")
	startHaproxyHops(h, dir, haproxy)
	for _, port := range []string{"5000", "6000"} {
		lab.Eventually(b, "both hops", func() error {
			_, err := get(h.Transport(), "http://127.0.0.1:"+port)
			return err
		})
	}
	compare(b, "req/s", 0, func(port int) float64 {
		return number(`Requests/sec:\s+(\S+)`, h.Run(wrk, "-t1", "-c32", "-d2s", fmt.Sprint("http://127.0.0.1:", port)))
	})
	compare(b, "Gbit/s", 1, func(port int) float64 {
		var report struct {
			End struct {
				Received struct {
					Rate float64 `json:"bits_per_second"`
				} `json:"sum_received"`
			}
		}
		time.Sleep(200 * time.Millisecond) // iperf3's server listens anew after each test
		if err := json.Unmarshal([]byte(h.Run(iperf, "--client", "127.0.0.1", "--port", strconv.Itoa(port), "--time", "2", "--json")), &report); err != nil {
			b.Fatal(err)
		}
		return report.End.Received.Rate / 1e9
	})
}

func compare(b *testing.B, unit string, offset int, measure func(port int) float64) {
	var berth, haproxy []float64
	for range 3 {
		berth, haproxy = append(berth, measure(5000+offset)), append(haproxy, measure(6000+offset))
	}
	slices.Sort(berth)
	slices.Sort(haproxy)
	b.ReportMetric(berth[1], "berth-"+unit)
	b.ReportMetric(haproxy[1], "haproxy-"+unit)
	b.ReportMetric(berth[1]/haproxy[1], "ratio-"+unit)
}

const haproxyDefaults = `global
 maxconn 1000
 ssl-default-bind-ciphersuites TLS_AES_128_GCM_SHA256
 ssl-default-server-ciphersuites TLS_AES_128_GCM_SHA256
defaults
 mode tcp
 timeout connect 3s
 timeout client 1m
 timeout server 1m
`

// startHaproxyHops leads ports 6000 and 6001 to 9000 and 9001.
func startHaproxyHops(h *lab.Host, dir folder, haproxy string) {
	ca := must(pki.NewCA("bench", time.Now(), time.Hour, nil))
	pair := must(ca.IssueServer([]string{"127.0.0.1"}, time.Now(), time.Hour))
	mutual := fmt.Sprintf("ssl ssl-min-ver TLSv1.3 verify required crt %s ca-file %s", dir.write("hop.pem", string(pair.Cert)+string(pair.Key)), dir.write("hop-ca.pem", string(ca.Cert)))
	out, in := haproxyDefaults, haproxyDefaults
	for i := range 2 {
		out += fmt.Sprintf("listen hop%d\n bind 127.0.0.1:%d\n server next 127.0.0.1:%d %s\n", i, 6000+i, 6100+i, mutual)
		in += fmt.Sprintf("listen hop%d\n bind 127.0.0.1:%d %s\n server next 127.0.0.1:%d\n", i, 6100+i, mutual, 9000+i)
	}
	h.Start(haproxy, "-f", dir.write("out.cfg", out))
	h.Start(haproxy, "-f", dir.write("in.cfg", in))
}
