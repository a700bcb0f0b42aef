//go:build e2e && linux

package nomad_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/internal/testkit/lab"
)

// BenchmarkTargetNomadProxy compares registering the report's job through the
// proxy with registering its rewritten form at Nomad itself, both with TLS and
// ACLs. The two take turns, and each call changes the job, so that Nomad stores
// it. A "new" job needs two new reservations, and an "update" has them already.
// The "program" is nomad job run, and the "API" is one call on an open
// connection. The ratio is that of the medians. Target: 1.5 or less for
// the program, and 2 or less for the API.
func BenchmarkTargetNomadProxy(b *testing.B) {
	const direct, proxied = "https://10.1.0.9:4646", "https://10.1.0.9:4656"
	c := startSecured(b, "global")
	c.startBerth(b)
	// A report stands in for sync, whose passes would take the cores from both sides.
	c.run(b, lab.Peer(b, "curl"), "-sf", "-X", "PUT", "-H", "Authorization: Bearer "+strings.TrimSpace(c.run(b, "printenv", "BERTH_TOKEN")), "--json", `{"within":"1h"}`, "http://127.0.0.1:4780/v1/adapters/nomad.default")
	c.servers.Start(c.berth, "nomad", "proxy", "--listen", "10.1.0.9:4656", "--tls-cert", c.pem("global-server-nomad"), "--tls-key", c.pem("global-server-nomad-key")).Await("proxy ready")
	// Without the sidecar's number, any number of such jobs can have reservations.
	written := strings.Replace(c.run(b, c.nomad, c.job(b, "count-dash", "job", "run", "-output")...), `"Port": "21111"`, `"Port": ""`, 1)
	forms := map[string]string{proxied: written, direct: c.run(b, c.berth, "nomad", "rewrite", "--dry-run", c.write(b, "job.json", written))}
	clients := map[string]*nomadapi.Client{direct: c.securedAPI(b, direct), proxied: c.securedAPI(b, proxied)}

	serial := 0
	register := func(address, way, kind string) time.Duration {
		var request nomadapi.JobRegisterRequest
		must(b, json.Unmarshal([]byte(forms[address]), &request))
		serial++
		id := "update-" + address[len(address)-4:]
		if kind == "new" {
			id = fmt.Sprint("new-", serial)
		}
		request.Job.ID, request.Job.Name, request.Job.Meta = &id, &id, map[string]string{"serial": fmt.Sprint(serial)}
		text, err := json.Marshal(request)
		must(b, err)
		file, began := c.write(b, "job.json", string(text)), time.Now()
		if way == "program" {
			c.run(b, c.nomad, "job", "run", "-address", address, "-detach", "-json", file)
		} else {
			_, _, err = clients[address].Jobs().Register(request.Job, nil)
			must(b, err)
		}
		return time.Since(began)
	}
	for _, way := range []string{"program", "API"} {
		for _, kind := range []string{"new", "update"} {
			b.Run(way+"/"+kind, func(b *testing.B) {
				const rounds = 41
				for b.Loop() {
					var without, with []time.Duration
					for range rounds {
						without, with = append(without, register(direct, way, kind)), append(with, register(proxied, way, kind))
					}
					slices.Sort(without)
					slices.Sort(with)
					b.ReportMetric(without[rounds/2].Seconds()*1000, "ms-direct")
					b.ReportMetric(with[rounds/2].Seconds()*1000, "ms-proxy")
					b.ReportMetric(with[rounds/2].Seconds()/without[rounds/2].Seconds(), "ratio")
				}
			})
		}
	}
}
