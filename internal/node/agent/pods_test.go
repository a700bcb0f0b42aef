//go:build linux || darwin

package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
)

// giveAddress writes the file that a container runtime would.
func giveAddress(t *testing.T, dir, pod, address string, at time.Time) string {
	path := filepath.Join(dir, "pods-"+pod+"-eth0")
	text := fmt.Sprintf(`{"kind": "cniCacheV1", "cniArgs": [["IgnoreUnknown", "1"], ["K8S_POD_UID", %q]], "result": {"ips": [{"address": "%s/24"}]}}`, pod, address)
	check(t, os.WriteFile(path, []byte(text), 0o600))
	check(t, os.Chtimes(path, at, at))
	return path
}

func TestAPortLeadsOnlyToThePodThatAskedForIt(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	cfg.CNIResults, cfg.DataDir = t.TempDir(), t.TempDir()
	r := start(t, cfg).awaitReady()
	// The long label makes the agent keep the claim's labels in a file.
	labels := api.Labels{api.ObjectUIDLabel: "first", "long": strings.Repeat("x", 1000)}
	must(s.Client.PutClaim(t.Context(), api.Claim{Name: "a", Node: "n1", Labels: labels, TargetAddress: ip("10.244.0.2"), Ports: []api.Port{{HostPort: 17000}}}))(t)
	r.logs("its Pod or allocation does not have its address")
	wait := api.Wait{Claim: "a", For: api.Duration(300 * time.Millisecond)}
	if must(s.Client.Wait(t.Context(), wait))(t).Err() == nil {
		t.Error("a claim that is not forwarded counts as enforced")
	}
	file := giveAddress(t, cfg.CNIResults, "first", "10.244.0.2", time.Now())
	wait.For = api.Duration(time.Minute)
	check(t, must(s.Client.Wait(t.Context(), wait))(t).Err())
	r.decides(17000, firewall.ReasonClaimed)

	s.Stop()
	check(t, os.Remove(file))
	r.decides(17000, firewall.ReasonUnclaimed)
	giveAddress(t, cfg.CNIResults, "first", "10.244.0.2", time.Now().Add(-time.Second))
	r.decides(17000, firewall.ReasonClaimed)

	// The first Pod's file is left behind, and the agent starts from its saved state.
	r.stop()
	giveAddress(t, cfg.CNIResults, "second", "10.244.0.2", time.Now())
	r = start(t, cfg)
	r.decides(17000, firewall.ReasonUnclaimed)
	r.until("no port to have been open", func() bool { return len(r.closed) == 0 })
}

func TestCNIResultsFromBeforeTheBootOrHalfWrittenNameNoPod(t *testing.T) {
	results := cniResults{dir: t.TempDir(), booted: bootTime()}
	giveAddress(t, results.dir, "old", "10.244.0.2", bootTime().Add(-time.Hour))
	giveAddress(t, results.dir, "new", "10.244.0.3", time.Now())
	check(t, os.WriteFile(filepath.Join(results.dir, "torn"), []byte(`{"cniArgs": [`), 0o600))
	if got := fmt.Sprint(must(results.read())(t)); got != "map[10.244.0.3:new]" {
		t.Errorf("the Pods are %s", got)
	}
}

func TestAnAgentLeavesTheReturnOfAKubernetesNodeToTheAdapter(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	node := api.Node{Name: "n1", Address: ip("10.0.0.5"), Labels: api.Labels{api.ClusterLabel: "c1"}}
	must(s.Client.PutNode(t.Context(), node))(t)
	r := start(t, cfg).awaitReady()
	check(t, s.Client.DeleteNode(t.Context(), "n1"))
	r.logs("its Kubernetes Node is gone")
	r.decides(17000, firewall.ReasonUnclaimed)
	if _, err := s.Client.Node(t.Context(), "n1"); api.CodeOf(err) != api.CodeNotFound {
		t.Errorf("looking the node up gave %v", err)
	}
	must(s.Client.PutNode(t.Context(), node))(t)
	check(t, must(s.Client.Wait(t.Context(), api.Wait{Node: "n1", For: api.Duration(time.Minute)}))(t).Err())
}

func TestAWithheldForwardKeepsItsTwinShut(t *testing.T) {
	check := podCheck{pods: podsByAddress{}, withheld: map[string]bool{}}
	c := api.Claim{Name: "a", Labels: api.Labels{api.ObjectUIDLabel: "gone"}, TargetAddress: ip("172.26.64.2"), Ports: []api.Port{{HostPort: 17000, Protocol: api.TCP, TwinPort: 23000}}}
	rules := firewall.NewRules(api.Node{}, []api.Range{officeRange()}, nil)
	rules.Update(check.filter(nil, []api.Claim{c}))
	for _, port := range []api.HostPort{17000, 23000} {
		if v := rules.Verdict(firewall.Packet{Source: ip("10.1.0.9"), Protocol: api.TCP, Port: port}); v.Allowed {
			t.Errorf("%d: %s", port, v)
		}
	}
}

func TestAnAgentThatFindsNoneOfItsPodsIsNotReady(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	cfg.CNIResults, cfg.DataDir = t.TempDir(), t.TempDir()
	r := start(t, cfg).awaitReady()
	unready := func(why string) {
		t.Helper()
		lab.Eventually(t, "the agent to say: "+why, func() error {
			if got := r.agent.unready(); !strings.HasPrefix(got, why) || why == "" && got != "" {
				return fmt.Errorf("it says %q", got)
			}
			return nil
		})
	}
	unready("")
	must(s.Client.PutClaim(t.Context(), api.Claim{Name: "a", Node: "n1", Labels: api.Labels{api.ObjectUIDLabel: "first"}, TargetAddress: ip("10.244.0.2"), Ports: []api.Port{{HostPort: 17000}}}))(t)
	unready("the CNI results give no Pod")
	file := giveAddress(t, cfg.CNIResults, "first", "10.244.0.2", time.Now())
	unready("")

	// Neither an outage nor a Pod that ends during it is the agent's fault.
	s.Stop()
	check(t, os.Remove(file))
	r.decides(17000, firewall.ReasonUnclaimed)
	unready("")
	r.stop()
	r = start(t, cfg)
	unready("no server has taken its heartbeat")
}
