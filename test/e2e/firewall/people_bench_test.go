//go:build e2e && linux

package firewall_test

import (
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// BenchmarkTargetLetMeIn times what the page's button does, up to the first
// answer from the port: a grant from me by role access, the wait for the kernel,
// and one exchange over TCP. It takes turns with a claim and its wait, 200
// times. Target: the ratio of the medians is within 3.
func BenchmarkTargetLetMeIn(b *testing.B) {
	const rounds = 200
	d := newDeployment(b)
	tools := newRange("tools", 7100, 7199)
	tools.Grantable = api.Duration(time.Hour)
	d.start([]api.Range{tools})
	d.put(claim("arena", "", api.Port{Name: "debug", HostPort: 7100}))
	serveTCP(d.node, 7100)
	// The server listens on loopback, so the developer's calls come through a proxy there.
	_, err := d.api.Apply(b.Context(), api.Apply{Settings: api.Settings{TrustedProxies: []api.Source{"127.0.0.1"}}})
	must(b, err)
	token, err := d.api.CreateToken(b.Context(), api.Token{Name: "dev", Role: api.RoleAccess})
	must(b, err)
	dev, err := client.New(client.Config{Token: token.Secret, Transport: forwarding{d.node.Transport(), "198.51.100.2"}})
	must(b, err)
	enforced := func(c *client.Client, claim string) {
		waited, err := c.Wait(b.Context(), api.Wait{Claim: claim, For: api.Duration(lab.Patience)})
		must(b, errors.Join(err, waited.Err()))
	}
	for b.Loop() {
		var presses, claims []time.Duration
		for range rounds {
			began := time.Now()
			_, err := dev.PutGrant(b.Context(), api.Grant{Name: "mine", Claim: "arena", Port: "debug", From: []api.Source{api.Me}, For: tools.Grantable})
			must(b, err)
			enforced(dev, "arena")
			_, err = ask(d.outside, "tcp "+nodeOuter4+":7100")
			must(b, err)
			presses = append(presses, time.Since(began))
			must(b, dev.RemoveGrant(b.Context(), "mine"))
			enforced(dev, "arena")

			began = time.Now()
			d.put(claim("other", "", api.Port{Range: "tools"}))
			enforced(d.api, "other")
			claims = append(claims, time.Since(began))
			must(b, d.api.Release(b.Context(), "other", ""))
			_, err = d.api.Wait(b.Context(), api.Wait{Node: "n1", For: api.Duration(lab.Patience)})
			must(b, err)
		}
		b.ReportMetric(percentile(presses, 50).Seconds()*1000, "press-ms")
		b.ReportMetric(percentile(claims, 50).Seconds()*1000, "claim-ms")
		b.ReportMetric(float64(percentile(presses, 50))/float64(percentile(claims, 50)), "ratio")
	}
}

// forwarding adds the header that a proxy would.
type forwarding struct {
	http.RoundTripper
	caller string
}

func (f forwarding) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("X-Forwarded-For", f.caller)
	return f.RoundTripper.RoundTrip(r)
}
