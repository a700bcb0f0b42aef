//go:build e2e && linux

package kube_test

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/testkit/lab"
)

// agonesRange adds to chartValues.
const agonesRange = `  - {name: fleet, ports: 7500-7599, managedBy: agones, allow: [10.1.0.0/24]%s}
`

// runningGameServer has the status that Agones would write for the Pod with these addresses.
const runningGameServer = `
apiVersion: agones.dev/v1
kind: GameServer
metadata: {name: duel}
spec: {ports: [{name: status, range: fleet, protocol: TCP, containerPort: 8080}]}
status:
  state: Ready
  nodeName: n1
  ports: [{name: status, port: 7500}]
  addresses: [{type: PodIP, address: %q}, {type: PodIP, address: %q}]
`

// testGameServersOwnAddress calls a GameServer's Pod from hosts that have a route to it.
func (c *realNode) testGameServersOwnAddress(t *testing.T) {
	values := fmt.Sprintf(chartValues, "10.1.0.0/24") + agonesRange + "metrics: {enabled: true}"
	c.upgrade(t, fmt.Sprintf(values, ""))
	c.run(t, "", "kubectl apply -f "+ownInputs().path(t, "", "agones-crds.yaml"))
	c.run(t, strings.Replace(thief, "thief", "duel", 1), "kubectl -n games create -f -")
	c.run(t, "", "kubectl -n games wait --for=condition=Ready pod/duel --timeout=60s")
	pod := strings.Fields(c.run(t, "", "kubectl -n games get pod duel -o jsonpath={.status.podIPs[*].ip}"))
	lab.Eventually(t, "the GameServer to be admitted", func() error {
		_, err := c.try(t, fmt.Sprintf(runningGameServer, pod[0], pod[1]), "kubectl -n games create -f -")
		return err
	})
	c.awaitOutput(t, inServer+"berth services duel.games", ":7500")
	c.allowed.Route(pod[0]+"/32", nodeAddress)
	c.outsider.Route(pod[0]+"/32", nodeAddress)
	c.outsider.Route(pod[1]+"/128", nodeAddress6)
	reach := func(from *lab.Host, want bool, addresses ...string) {
		t.Helper()
		for _, address := range addresses {
			lab.Eventually(t, fmt.Sprintf("%s to reach %s: %t", from.Name, address, want), func() error {
				return equal(answers(from, "tcp", net.JoinHostPort(address, "8080"), time.Second), want)
			})
		}
	}
	reach(c.outsider, true, pod...)

	c.upgrade(t, fmt.Sprintf(values, ", guardTarget: true"))
	reach(c.outsider, false, pod...)
	reach(c.allowed, true, pod[0])

	c.run(t, "", "kubectl -n games delete gameserver duel")
	reach(c.outsider, true, pod...)
	c.run(t, "", "kubectl -n games delete pod duel")
	c.upgrade(t, strings.Replace(values, agonesRange, "", 1))
	c.awaitOutput(t, "kubectl get portranges -o jsonpath=[{.items[*].metadata.name}]", "[game tools]")
}

// misplacedGameServer names a private range, and has a number of a public one.
const misplacedGameServer = `
apiVersion: agones.dev/v1
kind: GameServer
metadata: {name: misplaced}
spec: {ports: [{name: debug, range: fleet, portPolicy: Passthrough, protocol: TCP}]}
status: {state: Ready, nodeName: n1, ports: [{name: debug, port: 7650}]}
`

func (c *realNode) testMisplacedGameServer(t *testing.T) {
	values := fmt.Sprintf(chartValues, "10.1.0.0/24")
	c.upgrade(t, values+fmt.Sprintf(agonesRange, "")+"  - {name: public, ports: 7600-7699, managedBy: agones, allow: [any]}\nmetrics: {enabled: true}")
	c.awaitOutput(t, "kubectl get portranges fleet public -o jsonpath={.items[*].status.conditions[*].status}", "True True True True")
	c.serve(7650)
	c.reach(t, c.outsider, "tcp", 7650, true)
	c.run(t, misplacedGameServer, "kubectl -n games create -f -")
	c.reach(t, c.outsider, "tcp", 7650, false)
	c.reach(t, c.allowed, "tcp", 7650, true)
	c.awaitEvent(t, "games", "misplaced", `that is in range "public", so it is open to 10.1.0.0/24`)
	lab.Eventually(t, "doctor to tell", func() error {
		out, _ := c.try(t, "", inServer+"berth doctor") // it fails with a finding
		return contains(out, "games/misplaced")
	})
	c.run(t, "", "kubectl -n games delete gameserver misplaced")
	c.upgrade(t, values+"metrics: {enabled: true}")
	c.awaitOutput(t, "kubectl get portranges -o jsonpath=[{.items[*].metadata.name}]", "[game tools]")
}
