//go:build e2e && linux

package firewall_test

import (
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
	"golang.org/x/sync/errgroup"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// BenchmarkTargetListings times each listing, explain, doctor and firewall show,
// through the command and through the API, with 100 claims and with 100,000. Half
// of the claims are on the one node of 100 that has an agent, and half are of one
// service. The figures are medians of 3. "x-output" is how many times more the time
// grew than the output did. Target: 3 or less, but for --search, doctor and
// firewall show, which must read every name, claim or rule to say little.
func BenchmarkTargetListings(b *testing.B) {
	small, large := deploymentWith(b, 100), deploymentWith(b, 100000)
	for _, c := range []struct{ command, path string }{
		{"claims", "/v1/claims?"},
		{"claims --node n1", "/v1/claims?node=n1"},
		{"claims --service big", "/v1/claims?service=big"},
		{"claims --range tools", "/v1/claims?range=tools"},
		{"claims --port 30000", "/v1/claims?port=30000"},
		{"claims --search first", "/v1/claims?search=first"},
		{"services", "/v1/services?"},
		{"services first", "/v1/services/first?"},
		{"nodes", "/v1/nodes?"},
		{"ranges", "/v1/usage?"},
		{"grants", "/v1/grants?"},
		{"bans", "/v1/bans?"},
		{"tokens", "/v1/tokens?"},
		{"reservations", "/v1/reservations?"},
		{"adapters", "/v1/adapters?"},
		{"explain n1:30000 --from 10.1.0.2", "/v1/explain?node=n1&port=30000&protocol=tcp&from=10.1.0.2"},
		{"doctor", ""},
		{"firewall show", ""},
	} {
		b.Run(c.command, func(b *testing.B) {
			compare := func(way string, call func(*deployment) int) {
				few, fewBytes := medianOf3(small, call)
				many, manyBytes := medianOf3(large, call)
				b.ReportMetric(few.Seconds()*1000, way+"-ms-100")
				b.ReportMetric(many.Seconds()*1000, way+"-ms-100000")
				b.ReportMetric(float64(many)/float64(few)/max(1, float64(manyBytes)/float64(fewBytes)), way+"-x-output")
			}
			for b.Loop() {
				compare("command", func(d *deployment) int { return len(d.node.Run(d.berth, strings.Fields(c.command)...)) })
				if c.path != "" {
					compare("api", func(d *deployment) int { return d.readAllPages(c.path) })
				}
			}
		})
	}
}

func medianOf3(d *deployment, call func(*deployment) int) (median time.Duration, bytes int) {
	var times []time.Duration
	for range 3 {
		began := time.Now()
		bytes = call(d)
		times = append(times, time.Since(began))
	}
	return percentile(times, 50), bytes
}

// readAllPages returns how many bytes a route answers with.
func (d *deployment) readAllPages(path string) (bytes int) {
	transport := d.node.Transport()
	defer transport.CloseIdleConnections()
	for after := ""; ; {
		req, err := http.NewRequestWithContext(d.t.Context(), http.MethodGet, client.DefaultServer+path+after, nil)
		must(d.t, err)
		req.Header.Set("Authorization", "Bearer "+adminToken)
		resp, err := transport.RoundTrip(req)
		must(d.t, err)
		body, err := io.ReadAll(resp.Body)
		must(d.t, resp.Body.Close())
		var page struct {
			Next string `json:"next"`
		}
		if err != nil || resp.StatusCode != http.StatusOK || json.Unmarshal(body, &page) != nil {
			d.t.Fatalf("%s gave %s, %v: %.200s", path, resp.Status, err, body)
		}
		if bytes += len(body); page.Next == "" {
			return bytes
		}
		after = "&after=" + page.Next
	}
}

// deploymentWith has that many claims in range game, and the same few other objects whatever their number.
func deploymentWith(b *testing.B, claims int) *deployment {
	const nodes = 100
	d := newDeployment(b)
	d.start([]api.Range{newRange("game", 5000, 29999, "any"), newRange("tools", 30000, 30099, "10.1.0.0/24")})
	for i := 2; i <= nodes; i++ {
		_, err := d.api.PutNode(b.Context(), api.Node{Name: fmt.Sprint("n", i), Address: netip.AddrFrom4([4]byte{10, 9, 0, byte(i)})})
		must(b, err)
	}
	var group errgroup.Group
	group.SetLimit(64)
	for i := range claims {
		port := api.Port{Name: "p", HostPort: api.HostPort(5000 + i/4), Protocol: []api.Protocol{api.TCP, api.UDP}[i/2%2]}
		c := api.Claim{Name: fmt.Sprint("c", i), Node: "n1", Service: fmt.Sprint("s", i/20), Ports: []api.Port{port}}
		if i%2 == 1 {
			c.Node, c.Service = fmt.Sprint("n", 2+i%(nodes-1)), "big"
		}
		group.Go(func() error {
			_, err := d.api.PutClaim(b.Context(), c)
			return err
		})
	}
	must(b, group.Wait())
	for _, command := range []string{
		"claims add first --service first --port p,host=30000", "grants add first --from 198.51.100.2 --for 1h", "bans add 203.0.113.0/24",
		"tokens add reader --role reader", "reservations add r --range tools", "claims add first --service first --port p,host=30000 --wait=2m",
	} {
		d.says(command, "")
	}
	return d
}
