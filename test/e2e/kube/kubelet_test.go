//go:build e2e && linux

package kube_test

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/wait"
)

const chartValues = `
image: {repository: "` + registry + `/berth"}
ranges:
  - {name: game, ports: 7000-7099, allow: [any]}
  - {name: tools, ports: 7100-7199, allow: [%s]}
`

const ownSecretsAndEtcd = `
tokens: {existingSecret: my-tokens}
tls: {existingSecret: my-tls}
server: {replicas: 2, etcd: {endpoints: ["http://` + nodeAddress + `:2379"], prefix: /berth/}}
`

const volume = `
apiVersion: v1
kind: PersistentVolume
metadata: {name: berth}
spec: {capacity: {storage: 10Gi}, accessModes: [ReadWriteOnce], hostPath: {path: %s}}
`

const arena = `
apiVersion: v1
kind: Pod
metadata:
  name: arena
  labels: {app: arena}
  annotations:
    ports.berth.dev/game: range=game,protocol=udp
    ports.berth.dev/status: range=tools
    ports.berth.dev/admin: range=tools,protocol=tcp+udp,count=2
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: arena
      image: localhost/arena:test
      imagePullPolicy: Never
      ports: [{name: status, containerPort: 8080}]
    - name: environment
      image: localhost/pause:test
      imagePullPolicy: Never
      env: [{name: OWN, value: "port $(BERTH_PORT_GAME)"}]
`

// thief asks for no port, but listens where the arena did.
const thief = `
apiVersion: v1
kind: Pod
metadata: {name: thief}
spec:
  containers:
    - name: arena
      image: localhost/arena:test
      imagePullPolicy: Never
      env: [{name: BERTH_PORT_GAME, value: "7000"}, {name: BERTH_PORT_STATUS, value: "8080"}]
`

// realNode is a cluster with one node that has a kubelet, and two hosts that call it.
type realNode struct {
	*cluster
	allowed, outsider *lab.Host
	// chart is the packaged one, whose image is in the registry.
	chart string
	// The arena's public and private host ports.
	gamePort   string
	statusPort int
}

// released returns the chart and the two programs of the latest release.
// In a shallow clone today's stand in, and an upgrade proves less.
func released(t *testing.T) (chart string, programs []string) {
	dir, found := lab.ReleasedSource(t)
	if !found {
		dir = lab.Root(t)
	}
	return filepath.Join(dir, "deploy", "helm", "berth"), []string{lab.BuildFrom(t, dir, "./cmd/berth"), lab.BuildFrom(t, dir, "./cmd/berth-kube")}
}

// TestKubelet installs the chart for real, on a node with a kubelet and containerd. Its parts build on each other.
func TestKubelet(t *testing.T) {
	t.Parallel()
	node := lab.NewHost(t, "n1")
	c := &realNode{allowed: lab.NewHost(t, "allowed"), outsider: lab.NewHost(t, "outsider")}
	network := lab.NewNetwork(t)
	network.Join(node, nodeAddress+"/8", serviceAddress+"/32", nodeAddress6+"/64")
	network.Join(c.allowed, "10.1.0.5/8")
	network.Join(c.outsider, "10.2.0.5/8", "fd00::25/64")
	chart, programs := released(t)
	var image string
	c.chart, image = makeDist(t)
	startRegistry(t, node)
	push(t, node, image)
	c.cluster = startCluster(t, node)
	data := filepath.Join(c.dir, "volume")
	must(t, errors.Join(os.Mkdir(data, 0o700), os.Chown(data, 65532, 65532)))
	c.writeImage(t, "released", programs...)
	c.startKubelet(t)
	t.Cleanup(func() { c.showPods(t) })

	c.run(t, fmt.Sprintf(volume, data), "kubectl create -f -")
	c.addNamespace(t, "berth", nil)
	c.run(t, fmt.Sprintf(chartValues, "10.1.0.0/24"), "helm -n berth install berth "+chart+" -f - --set image.repository=localhost/released,image.tag=test --wait --wait-for-jobs --timeout 2m")
	c.addNamespace(t, "games", map[string]string{"berth.dev/enabled": "true", "pod-security.kubernetes.io/enforce": "baseline"})
	c.startArena(t)
	c.reach(t, c.allowed, "tcp", 7102, true)

	_ = t.Run("an upgrade from the release drops no packet", c.testUpgrade) &&
		t.Run("a Pod is Ready once it is reachable, in both families", c.testPod) &&
		t.Run("the agent's rights let it see eBPF data paths", c.testDataPaths) &&
		t.Run("the agent's rights let it see the node's sshd and kubelet", c.testLockOut) &&
		t.Run("a game displaces no part of Berth", c.testPriority) &&
		t.Run("a range can guard a GameServer's own address", c.testGameServersOwnAddress) &&
		t.Run("a GameServer's number of another range gets the stricter sources", c.testMisplacedGameServer) &&
		t.Run("an agent that finds no Pod fails the upgrade", c.testBlindAgent) &&
		t.Run("sign-in, proxies and a way in are values", c.testPeople) &&
		t.Run("a Pod that is bound without berth-kube starts only with its ports", c.testBoundInAnOutage) &&
		t.Run("a server without its volume gets everything back", c.testLostVolume) &&
		t.Run("secrets of the user's own, and an external etcd", c.testOwnSecrets) &&
		t.Run("every part follows a new CA and new tokens", c.testRenewal) &&
		t.Run("a port does not lead to the next Pod at its address", c.testReusedAddress) &&
		t.Run("an uninstall ends the forwards and keeps the guards", c.testUninstall) &&
		t.Run("a first install removes the startup taint", c.testFirstInstall)
}

func (c *realNode) upgrade(t *testing.T, values string, flags ...string) {
	t.Helper()
	c.run(t, values, "helm -n berth upgrade berth "+c.chart+" -f - --wait --timeout 2m "+strings.Join(flags, " "))
}

func (c *realNode) startArena(t *testing.T) {
	t.Helper()
	lab.Eventually(t, "the Pod to be admitted", func() error {
		_, err := c.try(t, arena, "kubectl -n games create -f -")
		return err
	})
	c.run(t, "", "kubectl -n games wait --for=condition=Ready pod/arena --timeout=60s")
}

const inServer = "kubectl -n berth exec deploy/berth -- "

// arenaClaim waits until the arena has the one claim, and that is enforced.
func (c *realNode) arenaClaim(t *testing.T) api.Claim {
	t.Helper()
	var claims api.List[api.Claim]
	lab.Eventually(t, "the claim to be enforced", func() error {
		out, err := c.try(t, "", inServer+"berth claims -o json")
		if err = errors.Join(err, json.Unmarshal([]byte(out), &claims)); err != nil {
			return err
		}
		return errors.Join(equal(len(claims.Items), 1), contains(out, `"enforced"`))
	})
	return claims.Items[0]
}

// undisturbed calls the arena throughout a change. Every datagram of a player
// must be answered, and the outsider must never get in at the private port.
func (c *realNode) undisturbed(t *testing.T, private int, change func()) {
	ctx, stop := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	callers.Go(func() {
		for sent := 1; wait.For(ctx, 10*time.Millisecond); sent++ {
			if !answers(c.outsider, "udp", nodeAddress+":"+c.gamePort, 20*time.Second) {
				t.Errorf("datagram %d got no answer", sent)
				return
			}
		}
	})
	callers.Go(func() {
		for ctx.Err() == nil {
			if answers(c.outsider, "tcp", fmt.Sprint(nodeAddress, ":", private), 50*time.Millisecond) {
				t.Error("the outsider got in")
				return
			}
		}
	})
	change()
}

func (c *realNode) testUpgrade(t *testing.T) {
	before := c.run(t, "", inServer+"berth claims -o json")
	c.gamePort = "7000"
	c.undisturbed(t, 7102, func() {
		c.upgrade(t, `{image: {repository: "`+registry+`/berth", tag: ""}, metrics: {enabled: true}}`, "--reset-then-reuse-values")
		c.run(t, "", "kubectl -n berth rollout status daemonset/berth-agent --timeout=60s")
		must(t, contains(before, c.arenaClaim(t).UID))
		c.awaitOutput(t, "kubectl get portranges game tools -o jsonpath={.items[*].status.conditions[*].status}", "True True True True")
	})
	must(t, contains(c.run(t, "", "helm -n berth test berth --logs"), "Found nothing wrong"))
	must(t, contains(c.run(t, "", inServer+"berth version"), "v1.2.3+test"))

	must(t, contains(c.scrape(t, "http://127.0.0.1:4782/metrics"), "process_start_time_seconds"))
	// A replica of the release may lead for a moment longer, and it has no such token to make.
	c.awaitOutput(t, inServer+"berth token list", "reader")
}

func (c *realNode) testPod(t *testing.T) {
	_, err := c.core.Pods("games").Create(t.Context(), withHostPort(9999, newPod("games", "plain")), metav1.CreateOptions{})
	refused(t, err, `violates PodSecurity "baseline`)
	c.run(t, "", "kubectl -n games delete pod arena")
	c.startArena(t)
	must(t, contains(c.run(t, "", "kubectl -n games get pod arena -o jsonpath={.status.conditions[?(@.reason=='Enforced')].type}"), "berth.dev/PortsOpen"))

	claim := c.arenaClaim(t)
	game, _ := claim.Port("game")
	status, _ := claim.Port("status")
	admin, _ := claim.Port("admin")
	c.gamePort, c.statusPort = fmt.Sprint(game.HostPort), int(status.HostPort)
	c.awaitOutput(t, "kubectl -n games logs arena -c environment", "END")
	environment := c.run(t, "", "kubectl -n games logs arena -c environment")
	for _, variable := range []string{
		"BERTH_PORT_GAME=" + c.gamePort, "BERTH_ADDR_GAME=10.0.0.1:" + c.gamePort, "OWN=port " + c.gamePort,
		"BERTH_PORT_STATUS=8080", fmt.Sprint("BERTH_ADDR_STATUS=10.0.0.1:", status.HostPort),
		fmt.Sprint("BERTH_PORT_ADMIN=", admin.HostPort), "BERTH_COUNT_ADMIN=2", fmt.Sprint("BERTH_LAST_PORT_ADMIN=", admin.HostPort+1),
	} {
		must(t, contains(environment, "\n"+variable+"\n"))
	}
	for _, port := range []int{c.statusPort, int(admin.HostPort)} {
		c.reach(t, c.allowed, "tcp", port, true)
		must(t, equal(answers(c.outsider, "tcp", fmt.Sprint(nodeAddress, ":", port), time.Second), false))
	}
	for _, host := range []string{nodeAddress, nodeAddress6} {
		lab.Eventually(t, "an answer at "+host, func() error {
			return equal(answers(c.outsider, "udp", net.JoinHostPort(host, c.gamePort), time.Second), true)
		})
		c.awaitOutput(t, inServer+"berth services arena.games", net.JoinHostPort(host, c.gamePort))
	}
}

func (c *realNode) testBoundInAnOutage(t *testing.T) {
	c.run(t, strings.NewReplacer("  name: arena\n  labels: {app: arena}", "  name: early", "spec:", "spec:\n  schedulingGates: [{name: test}]").Replace(arena), "kubectl -n games create -f -")
	c.run(t, "", "kubectl -n berth scale deployment berth-kube --replicas=0")
	c.run(t, "", "kubectl -n berth wait --for=delete pods -l app.kubernetes.io/component=kube --timeout=60s")
	c.run(t, "", `kubectl -n games patch pod early --type=merge -p {"spec":{"schedulingGates":null}}`)
	c.awaitOutput(t, "kubectl -n games get pod early -o jsonpath={.status.containerStatuses[*].state.waiting.reason}", "CreateContainerConfigError CreateContainerConfigError")

	c.run(t, "", "kubectl -n berth scale deployment berth-kube --replicas=2")
	c.run(t, "", "kubectl -n games wait --for=condition=Ready pod/early --timeout=120s")
	port := c.run(t, "", `kubectl -n games get pod early -o jsonpath={.metadata.annotations.host-port\.berth\.dev/game}`)
	c.awaitOutput(t, "kubectl -n games logs early -c environment", "\nBERTH_PORT_GAME="+port+"\n")
	lab.Eventually(t, "an answer", func() error { return equal(answers(c.outsider, "udp", nodeAddress+":"+port, time.Second), true) })
	must(t, equal(c.run(t, "", "kubectl -n games get pod early -o jsonpath={.status.containerStatuses[*].restartCount}"), "0 0"))
	c.run(t, "", "kubectl -n games delete pod early")
}

func (c *realNode) testLostVolume(t *testing.T) {
	before := c.arenaClaim(t)
	values := fmt.Sprintf(chartValues, "10.1.0.0/24") + "metrics: {enabled: true}\nserver: {persistence: {enabled: false}}"
	c.undisturbed(t, c.statusPort, func() {
		c.upgrade(t, values)
		after := c.arenaClaim(t)
		must(t, equal(fmt.Sprint(after.Name, after.Ports[0].HostPort), fmt.Sprint(before.Name, before.Ports[0].HostPort)))
	})
	must(t, equal(c.run(t, "", "kubectl -n games get pod arena -o jsonpath={.status.conditions[?(@.type=='Ready')].status}"), "True"))

	c.upgrade(t, strings.Replace(values, "10.1.0.0/24", "10.2.0.0/24", 1))
	c.reach(t, c.outsider, "tcp", c.statusPort, true)
	c.reach(t, c.allowed, "tcp", c.statusPort, false)

	// The next part moves to an empty etcd. An agent that had not seen this change by then would freeze the range.
	c.upgrade(t, values)
	c.reach(t, c.allowed, "tcp", c.statusPort, true)
}

// putSecrets makes the user's own Secrets, or gives them a new CA and new tokens.
func (c *cluster) putSecrets(t *testing.T) {
	dir := filepath.Join(c.dir, rand.Text())
	c.Run(lab.Build(t, "./cmd/berth"), "tls", "init", "--dir", dir, "--host", "berth.berth.svc")
	for _, secret := range []string{
		fmt.Sprintf("my-tls --from-file=ca.crt=%s/ca.pem --from-file=tls.crt=%[1]s/server.pem --from-file=tls.key=%[1]s/server-key.pem", dir),
		fmt.Sprintf("my-tokens --from-literal=admin=a%s --from-literal=kube=k%[1]s --from-literal=agent=n%[1]s", rand.Text()+rand.Text()),
	} {
		c.run(t, c.run(t, "", "kubectl -n berth create secret generic --dry-run=client -o yaml "+secret), "kubectl apply -f -")
	}
}

func (c *realNode) testOwnSecrets(t *testing.T) {
	c.putSecrets(t)
	c.upgrade(t, fmt.Sprintf(chartValues, "10.1.0.0/24")+ownSecretsAndEtcd)
	c.arenaClaim(t)
	c.reach(t, c.allowed, "tcp", c.statusPort, true)
	c.reach(t, c.outsider, "tcp", c.statusPort, false)
}

func (c *realNode) testRenewal(t *testing.T) {
	const agents = "kubectl -n berth get pods -l app.kubernetes.io/component=agent -o jsonpath={.items[*].status.containerStatuses[*].containerID}"
	before := c.run(t, "", agents)
	c.putSecrets(t)
	// A change to a Pod makes the kubelet refresh its files now, and not within a minute.
	c.run(t, "", "kubectl -n berth annotate pods --all renewed=true")
	// Connections that are open would hide a part that keeps the old CA.
	c.run(t, "", "kubectl -n berth delete pods -l app.kubernetes.io/component=server")
	values := chartValues + ownSecretsAndEtcd
	c.upgrade(t, fmt.Sprintf(values, "10.2.0.0/24"))
	c.reach(t, c.outsider, "tcp", c.statusPort, true)
	c.upgrade(t, fmt.Sprintf(values, "10.1.0.0/24"))
	c.reach(t, c.outsider, "tcp", c.statusPort, false)
	must(t, equal(c.run(t, "", agents), before))
}

func (c *realNode) testBlindAgent(t *testing.T) {
	values := fmt.Sprintf(chartValues, "10.1.0.0/24") + "metrics: {enabled: true}"
	c.run(t, values, "helm -n berth upgrade berth "+c.chart+" -f - --set agent.cniResults=/var/lib/cni/result")
	c.awaitOutput(t, "kubectl -n berth get events --field-selector reason=Unhealthy", "the CNI results give no Pod")
	_, err := c.try(t, "", "kubectl -n berth rollout status daemonset/berth-agent --timeout=1s")
	refused(t, err, "timed out")
	out, err := c.try(t, "", "helm -n berth test berth --logs")
	must(t, errors.Join(equal(err != nil, true), contains(out, "agent.cniResults")))
	c.upgrade(t, values)
	c.reach(t, c.allowed, "tcp", c.statusPort, true)
}

func (c *realNode) testReusedAddress(t *testing.T) {
	address := c.arenaClaim(t).TargetAddress.String()
	c.run(t, "", "kubectl -n berth scale deployment berth --replicas=0")
	c.run(t, "", "kubectl -n berth wait --for=delete pods -l app.kubernetes.io/component=server --timeout=60s")
	c.run(t, "", "kubectl -n games delete pod arena")
	c.nextPodGets(t, address)
	c.run(t, thief, "kubectl -n games create -f -")
	lab.Eventually(t, "the next Pod to listen at the same address", func() error { return equal(answers(c.Host, "tcp", address+":8080", time.Second), true) })
	port := fmt.Sprint(nodeAddress, ":", c.statusPort)
	must(t, equal(answers(c.allowed, "tcp", port, time.Second), false))

	// As after a reboot, the agent starts with its saved state and no table.
	const agents = "-n berth -l app.kubernetes.io/component=agent"
	c.run(t, "", `kubectl -n berth patch daemonset berth-agent -p {"spec":{"template":{"spec":{"nodeSelector":{"away":"true"}}}}}`)
	c.run(t, "", "kubectl wait --for=delete pods --timeout=60s "+agents)
	c.Run(lab.Peer(t, "nft"), "delete", "table", "inet", "berth")
	c.run(t, "", "kubectl label node n1 away=true")
	c.awaitOutput(t, "kubectl logs "+agents, "applied the saved state")
	must(t, equal(answers(c.allowed, "tcp", port, time.Second), false))

	c.run(t, "", "kubectl -n berth scale deployment berth --replicas=1")
	c.awaitOutput(t, inServer+"berth claims -o json", "[]")

	// A node's only agent is never marked as silent, but it says when it stops.
	const capacity = `kubectl get node n1 -o jsonpath=[{.status.allocatable.range\.berth\.dev/game}]`
	c.awaitOutput(t, "kubectl logs "+agents, "agent ready")
	c.awaitOutput(t, capacity, "[100]")
	c.run(t, "", "kubectl label node n1 away-")
	c.awaitOutput(t, capacity, "[0]")
	c.run(t, "", "kubectl label node n1 away=true")
	c.awaitOutput(t, capacity, "[100]")
}

func (c *realNode) testUninstall(t *testing.T) {
	c.startArena(t)
	status, _ := c.arenaClaim(t).Port("status")
	c.reach(t, c.allowed, "tcp", int(status.HostPort), true)
	c.run(t, "", "helm -n berth uninstall berth --timeout 2m")

	must(t, equal(answers(c.allowed, "tcp", fmt.Sprint(nodeAddress, ":", status.HostPort), time.Second), false))
	c.serve(7199)
	c.reach(t, c.Host, "tcp", 7199, true)
	c.reach(t, c.outsider, "tcp", 7199, false)
	must(t, equal(c.run(t, "", "kubectl get portranges -o jsonpath={.items[*].metadata.finalizers}{.items[*].status.conditions}"), ""))
	must(t, equal(strings.Contains(c.run(t, "", "kubectl get node n1 -o jsonpath={.spec.taints}{.status.capacity}"), "berth.dev"), false))
	c.awaitOutput(t, "kubectl -n berth get daemonsets,deployments,jobs,clusterroles -l app.kubernetes.io/name=berth -o jsonpath={.items}", "[]")
	c.run(t, "", "kubectl -n games delete pod arena")
}

// testFirstInstall has other ranges than the last install, of which the node must remember nothing.
func (c *realNode) testFirstInstall(t *testing.T) {
	c.run(t, "", "kubectl delete crd portranges.berth.dev")
	c.run(t, "", "kubectl taint node n1 berth.dev/unguarded:NoSchedule")
	values := strings.Replace(fmt.Sprintf(chartValues, "10.1.0.0/24"), "7100-7199", "7200-7299", 1)
	c.run(t, values, "helm -n berth install berth "+c.chart+" -f - --set server.persistence.enabled=false --wait --timeout 2m")
	c.awaitOutput(t, "kubectl get node n1 -o jsonpath=[{.spec.taints}]", "[]")
	c.startArena(t)
	status, _ := c.arenaClaim(t).Port("status")
	c.reach(t, c.allowed, "tcp", int(status.HostPort), true)
}

// serve answers at a TCP port of the node itself, for as long as the node is there.
func (c *realNode) serve(port int) {
	listener := c.Listen("tcp", fmt.Sprint(":", port))
	go func() { _ = http.Serve(listener, http.NotFoundHandler()) }()
}

func (c *realNode) reach(t *testing.T, from *lab.Host, network string, port int, want bool) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%s to reach %d/%s: %t", from.Name, port, network, want), func() error {
		return equal(answers(from, network, fmt.Sprint(nodeAddress, ":", port), time.Second), want)
	})
}

// answers reports whether an arena replies at an address.
func answers(from *lab.Host, network, address string, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := from.Dial(ctx, network, address)
	if err != nil {
		return false
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(max(patience, time.Second)))
	fmt.Fprint(conn, "GET / HTTP/1.0\r\n\r\n")
	n, _ := conn.Read(make([]byte, 1024))
	return n > 0
}

func (c *cluster) showPods(t *testing.T) {
	if !t.Failed() {
		return
	}
	for _, command := range []string{
		"kubectl get pods -A -o wide",
		"kubectl get events -A --field-selector type=Warning",
		"kubectl -n berth logs -l app.kubernetes.io/name=berth --all-containers --prefix --tail=20 --ignore-errors",
	} {
		out, err := c.try(t, "", command)
		t.Logf("%s: %v\n%s", command, err, out)
	}
}
