//go:build e2e && linux

package kube_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// people adds to chartValues. Its provider is never called.
const people = `
metrics: {enabled: true}
signIn:
  issuer: https://id.example.com
  url: https://berth.example.com
  clientID: berth
  clientSecretFile: client-secret
  groups: [{name: developers, role: access, ranges: [tools]}]
signInSecret: oidc
trustedProxies: [10.3.0.0/24]
server:
  loadBalancer: {enabled: true, sourceRanges: [10.1.0.0/24]}
  ingress: {enabled: true, host: berth.example.com, tlsSecret: public}
`

func (c *realNode) testPeople(t *testing.T) {
	values := fmt.Sprintf(chartValues, "10.1.0.0/24")
	c.run(t, "", "kubectl -n berth create secret generic oidc --from-literal=client-secret=first")
	// Nothing here gives the Service and the Ingress an address, for which --wait would wait.
	c.run(t, values+people, "helm -n berth upgrade berth "+c.chart+" -f -")
	const service = "kubectl -n berth get service berth-api -o jsonpath={.spec.ports[*].targetPort},{.spec.loadBalancerSourceRanges},{.spec.externalTrafficPolicy},{.spec.ports[*].nodePort}"
	must(t, equal(c.run(t, "", service), `https,["10.1.0.0/24"],Local,`))
	must(t, equal(c.run(t, "", "kubectl -n berth get ingress berth -o jsonpath={..backend.service.port.name}"), "https"))

	// A dry run says which settings a file without any would remove.
	awaitSettings := func(want ...string) {
		t.Helper()
		lab.Eventually(t, "the settings", func() error {
			out, err := c.try(t, values[strings.Index(values, "ranges:"):], "kubectl -n berth exec -i deploy/berth -- berth apply --prune --dry-run -o json -f -")
			for _, text := range want {
				err = errors.Join(err, contains(out, text))
			}
			return errors.Join(err, equal(strings.Contains(out, `"settings"`), len(want) > 0))
		})
	}
	awaitSettings("https://id.example.com", "developers", "10.3.0.0/24")
	c.upgrade(t, values+"metrics: {enabled: true}")
	awaitSettings()
}
