//go:build e2e && linux

package kube_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/wait"
)

const pairValues = `
image: {repository: "` + registryAddress + `/berth", pullSecrets: [registry]}
tls: {existingSecret: my-tls}
ranges:
  - {name: game, ports: 7000-7099, allow: [any]}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24]}
`

const threeServers = "server: {replicas: 3}\n"

// The ports of each node's two Pods.
const (
	playersPort   = "7000"
	forwardedPort = "7100"
	hostsPort     = "7150"
	unheldPort    = "7160"
)

const unheld = `
apiVersion: v1
kind: Pod
metadata: {name: unheld}
spec:
  hostNetwork: true
  nodeName: n2
  containers:
    - name: arena
      image: localhost/arena:test
      imagePullPolicy: Never
      ports: [{containerPort: ` + unheldPort + `}]
      env: [{name: BERTH_PORT_GAME, value: "7060"}, {name: BERTH_PORT_STATUS, value: "` + unheldPort + `"}]
`

// arenas are a Pod whose ports are forwarded, and one on its node's network.
const arenas = `
apiVersion: v1
kind: Pod
metadata:
  name: forwarded-%[1]s
  annotations:
    ports.berth.dev/game: host=` + playersPort + `,protocol=udp
    ports.berth.dev/status: host=` + forwardedPort + `
spec:
  nodeSelector: {kubernetes.io/hostname: %[1]s}
  containers: [{name: arena, image: localhost/arena:test, imagePullPolicy: Never}]
---
apiVersion: v1
kind: Pod
metadata:
  name: on-host-%[1]s
  annotations:
    ports.berth.dev/game: host=7050,protocol=udp
    ports.berth.dev/status: host=` + hostsPort + `
spec:
  hostNetwork: true
  nodeSelector: {kubernetes.io/hostname: %[1]s}
  containers: [{name: arena, image: localhost/arena:test, imagePullPolicy: Never}]
`

// TestAClustersLife takes the packaged chart and image through all that happens to a cluster. Its parts build
// on each other. An outsider calls the private ports throughout, and players wherever no node is down.
func TestAClustersLife(t *testing.T) {
	t.Parallel()
	p := startPair(t)
	p.addNamespace(t, "berth", nil)
	p.putSecrets(t)
	chart := p.install(t, pairValues)
	helm := func(t *testing.T, values string) {
		t.Helper()
		p.run(t, pairValues+values, "helm -n berth upgrade --install berth "+chart+" -f - --wait --timeout 3m")
	}
	p.addNamespace(t, "games", optedIn())
	p.startArenas(t, "n1", "n2")
	defer p.keepCalling(t, "tcp", []string{"n1", "n2"}, []string{forwardedPort, hostsPort}, false)()
	// No agent could bring a token back, so it shows that the first server's data has lasted.
	p.run(t, "", inServer+"berth token create witness --role reader")
	keeps := func(t *testing.T, servers int, change func()) {
		t.Helper()
		defer p.keepCalling(t, "udp", []string{"n1", "n2"}, []string{playersPort}, true)()
		before := p.awaitClaims(t, 4)
		change()
		p.awaitServers(t, servers)
		must(t, equal(p.awaitClaims(t, 4), before))
		p.awaitOutput(t, inServer+"berth tokens", "witness")
	}

	_ = t.Run("one server becomes three", func(t *testing.T) {
		keeps(t, 3, func() { helm(t, threeServers) })
	}) && t.Run("each node is drained and restarted", func(t *testing.T) {
		for node, other := range map[string]string{"n1": "n2", "n2": "n1"} {
			stop := p.keepCalling(t, "udp", []string{other}, []string{playersPort}, true)
			p.run(t, "", "kubectl drain "+node+" --ignore-daemonsets --force --timeout=3m")
			p.restart(t, node)
			p.run(t, "", "kubectl uncordon "+node)
			p.startArenas(t, node)
			p.awaitServers(t, 3)
			stop()
		}
	}) && t.Run("both nodes crash with their Pods", func(t *testing.T) {
		// Nothing holds a Pod of a namespace that is not enabled, so its node needs the package.
		p.write(t, "n2/package", "")
		p.run(t, unheld, "kubectl -n default create -f -")
		p.awaitAnswer(t, p.allowed, "tcp", "n2", unheldPort)
		defer p.keepCalling(t, "tcp", []string{"n2"}, []string{unheldPort}, false)()
		p.restart(t, "n1", "n2")
		p.awaitArenas(t, "n1", "n2")
		p.awaitAnswer(t, p.allowed, "tcp", "n2", unheldPort)
		p.run(t, "", "kubectl -n default delete pod unheld --grace-period=1")
		p.awaitServers(t, 3)
	}) && t.Run("the first server loses its volume", func(t *testing.T) {
		keeps(t, 3, func() {
			p.run(t, "", "kubectl -n berth scale deployment berth --replicas=0")
			p.run(t, "", "kubectl -n berth wait --for=delete pods -l app.kubernetes.io/component=server,pod-template-hash --timeout=60s")
			volume := p.run(t, "", "kubectl -n berth get pvc berth -o jsonpath={.spec.volumeName}")
			p.Run("sh", "-ec", `cd "$0/$1"; rm -r berth`, p.dir, volume)
			p.run(t, "", "kubectl -n berth scale deployment berth --replicas=1")
		})
	}) && t.Run("the CA is renewed", func(t *testing.T) {
		keeps(t, 3, func() {
			p.putSecrets(t)
			// A change to a Pod makes the kubelet refresh its files now, and not within a minute.
			p.run(t, "", "kubectl -n berth annotate pods --all renewed=true")
			p.run(t, "", "kubectl -n berth delete pods -l app.kubernetes.io/component=server")
			p.awaitOutput(t, inServer+"berth ban 192.0.2.7 --for 1m --wait", "192.0.2.7")
		})
	}) && t.Run("an uninstall and a new install", func(t *testing.T) {
		p.run(t, "", "helm -n berth uninstall berth --timeout 2m")
		helm(t, threeServers)
		p.awaitArenas(t, "n1", "n2")
		p.awaitServers(t, 3)
	}) && t.Run("three servers become one", func(t *testing.T) {
		keeps(t, 1, func() { helm(t, "") })
		must(t, contains(p.run(t, "", "helm -n berth test berth --logs"), "Found nothing wrong"))
	})
}

func (p *pair) startArenas(t *testing.T, nodes ...string) {
	t.Helper()
	for _, node := range nodes {
		lab.Eventually(t, "the Pods to be admitted", func() error {
			_, err := p.try(t, fmt.Sprintf(arenas, node), "kubectl -n games apply -f -")
			return err
		})
	}
	p.awaitArenas(t, nodes...)
}

// awaitArenas waits until the nodes' Pods answer those who may call them.
func (p *pair) awaitArenas(t *testing.T, nodes ...string) {
	t.Helper()
	for _, node := range nodes {
		p.awaitAnswer(t, p.allowed, "tcp", node, hostsPort)
		p.awaitAnswer(t, p.allowed, "tcp", node, forwardedPort)
		p.awaitAnswer(t, p.outsider, "udp", node, playersPort)
	}
}

func (p *pair) awaitAnswer(t *testing.T, from *lab.Host, network, node, port string) {
	t.Helper()
	lab.Eventually(t, node+" to answer at "+port, func() error {
		return equal(answers(from, network, addressOf(node)+":"+port, time.Second), true)
	})
}

// keepCalling has the outsider call the nodes' ports until stop. Each call must be answered, or none.
func (p *pair) keepCalling(t *testing.T, network string, nodes, ports []string, answered bool) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	patience := 50 * time.Millisecond
	if answered {
		patience = 20 * time.Second
	}
	var callers sync.WaitGroup
	for _, node := range nodes {
		for _, port := range ports {
			callers.Go(func() {
				for address := addressOf(node) + ":" + port; wait.For(ctx, 20*time.Millisecond); {
					if answers(p.outsider, network, address, patience) != answered {
						t.Errorf("at %s, the outsider's call to %s was answered: %t", time.Now().Format(time.TimeOnly), address, !answered)
						return
					}
				}
			})
		}
	}
	stop = func() {
		cancel()
		callers.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func awaitList[T any](t *testing.T, p *pair, noun string, count int, check func(T) error) []T {
	t.Helper()
	var list api.List[T]
	lab.Eventually(t, fmt.Sprint(count, " ", noun), func() error {
		out, err := p.try(t, "", inServer+"berth "+noun+" -o json")
		list.Items = nil
		err = errors.Join(err, json.Unmarshal([]byte(out), &list), equal(len(list.Items), count))
		for _, item := range list.Items {
			err = errors.Join(err, check(item))
		}
		return err
	})
	return list.Items
}

// awaitClaims waits until there are so many, all enforced, and returns their uids.
func (p *pair) awaitClaims(t *testing.T, count int) string {
	t.Helper()
	var uids strings.Builder
	for _, c := range awaitList(t, p, "claims", count, func(c api.Claim) error { return equal(c.Status.Firewall, api.Enforced) }) {
		uids.WriteString(c.UID + " ")
	}
	return uids.String()
}

// awaitServers waits until there are so many, and all vote.
func (p *pair) awaitServers(t *testing.T, count int) {
	t.Helper()
	awaitList(t, p, "servers", count, func(s api.Server) error {
		if s.Member.Away || s.Member.Role == api.Learner || s.Version == "" {
			return fmt.Errorf("there is %+v", s)
		}
		return nil
	})
	// Those that are being replaced count too.
	p.awaitOutput(t, `kubectl -n berth get pods -l app.kubernetes.io/component=server -o jsonpath=[{..containerStatuses[*].ready}]`, "["+strings.TrimSpace(strings.Repeat("true ", count))+"]")
}
