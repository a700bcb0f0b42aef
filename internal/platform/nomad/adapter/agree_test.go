package adapter

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"
	"pgregory.net/rapid"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	"github.com/berth/berth/internal/plan"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// The tests here send one job through `berth plan`, and through the rewrite
// and on to the claims of an allocation, and compare the two outcomes.

// agreedRanges differ in what a port that names no range gets.
func agreedRanges() map[string]string {
	const base = `
  - {name: game, ports: 7000-7099}
  - {name: mesh, ports: 25000-25099, managedBy: nomad, network: 10.2.0.0/24}
  - {name: pods, ports: 9000-9099, managedBy: agones}`
	return map[string]string{
		"no default or sidecar range": base,
		"ranges of Berth's": base + `
  - {name: default, ports: 8000-8999}
  - {name: sidecar, ports: 21000-21255}`,
		"Nomad's dynamic ports": `
  - {name: game, ports: 7000-7099}
  - {name: nomad, ports: 20000-50000, managedBy: nomad}`,
		"ranges of Nomad's": base + `
  - {name: default, ports: 25100-25199, managedBy: nomad, network: 10.3.0.0/24}
  - {name: sidecar, ports: 25200-25299, managedBy: nomad}`,
	}
}

type comparison struct {
	Rewriter
	t *testing.T
	// refused and compared count refusals and ports, to show that both were met.
	refused, compared int
}

// schedule does what Nomad would with a group: it picks each dynamic number
// from the range of the port's host network, or else from outside all ranges.
func (c *comparison) schedule(j job, g group) *allocation {
	a := &allocation{ID: "a", TaskGroup: g.Name, Job: j}
	for _, n := range g.Networks {
		for i, p := range n.ports() {
			m := nomadapi.PortMapping{Label: p.Label, Value: 40000 + i, To: p.To, HostIP: "10.0.0.1"}
			for _, r := range c.Ranges {
				if r.Network.IsValid() && r.Name == strings.TrimPrefix(p.HostNetwork, "berth-") && p.HostNetwork != "default" {
					m.Value, m.HostIP = int(r.Ports[0].Last)-i, r.Network.Addr().Next().String()
				}
			}
			if p.Value != 0 {
				m.Value = p.Value
			}
			a.AllocatedResources.Shared.Ports = append(a.AllocatedResources.Shared.Ports, m)
		}
	}
	return a
}

// guardedBy returns the range whose sources may reach a port of a claim.
func (c *comparison) guardedBy(p api.Port) string {
	for _, r := range c.Ranges {
		if r.Ports.Contains(p.HostPort) && (!r.Network.IsValid() || r.Network.Contains(p.HostAddress)) {
			return r.Name
		}
	}
	return p.Range
}

// compare returns how plan, given the manifest, differs from what happens to the job.
func (c *comparison) compare(manifestText, jobJSON []byte) error {
	set, err := manifest.Read("f", manifestText, manifest.Options{})
	must(c.t, err)
	report := plan.Make(c.Ranges, set)
	var refusals []string
	for _, f := range report.Findings {
		// A service that names a wrong port fails in Nomad, at run time.
		if f.Severity == model.Error && f.Code != model.ServicePortUnknown {
			refusals = append(refusals, f.Message)
		}
	}
	j, err := ParseJob(jobJSON, "")
	must(c.t, err)
	rewritten, err := c.Rewrite(c.t.Context(), j)
	for _, r := range rewritten.made {
		must(c.t, c.Berth.Unreserve(c.t.Context(), r.Name))
	}
	if err != nil {
		c.refused++
		for line := range strings.SplitSeq(err.Error(), "\n") {
			if _, message, _ := strings.Cut(line, ": "); !slices.Contains(refusals, message) {
				return fmt.Errorf("the rewrite says %q, but plan says %q", line, refusals)
			}
		}
		return nil
	}
	if len(refusals) > 0 {
		return fmt.Errorf("the rewrite accepts it, but plan says %q", refusals)
	}
	must(c.t, j.refresh(j.view.Namespace))
	planned := map[string]plan.Workload{}
	for _, w := range report.Workloads {
		planned[w.Name] = w
	}
	for _, g := range j.view.TaskGroups {
		if err := c.compareGroup(planned[j.ID()+"/"+g.Name], c.schedule(j.view, g)); err != nil {
			return err
		}
	}
	return nil
}

func (c *comparison) compareGroup(w plan.Workload, a *allocation) error {
	node := api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1"), Status: api.NodeStatus{AgentStatus: api.AgentStatus{Firewall: true}}}
	claimer := newClaimer(a, node, api.Labels{})
	claimer.addGroupPorts(c.Ranges, nil)
	if len(claimer.ports) != len(a.AllocatedResources.Shared.Ports) {
		return fmt.Errorf("only %d of the ports %v are claimed", len(claimer.ports), a.AllocatedResources.Shared.Ports)
	}
	for _, got := range claimer.ports {
		i := slices.IndexFunc(w.Ports, func(p plan.Port) bool { return p.Name == got.Name })
		if i < 0 {
			return fmt.Errorf("plan does not show port %q", got.Name)
		}
		want := w.Ports[i]
		sameNumber := want.Policy == api.PolicyDynamic || want.HostPort == got.HostPort
		sameTarget := want.TargetPort == 0 || want.TargetPort == got.TargetPort
		if !sameNumber || !sameTarget || want.Range != c.guardedBy(got.Port) || want.Protocol != got.Protocol || want.Sidecar != got.Sidecar || !slices.Equal(want.Aliases, got.Aliases) {
			return fmt.Errorf("the claim has %+v in range %q, but plan shows %+v", got.Port, c.guardedBy(got.Port), want.Port)
		}
		c.compared++
	}
	static := slices.ContainsFunc(claimer.group.Networks, func(n network) bool { return len(n.ReservedPorts) > 0 })
	if static && (w.PerNode == nil || *w.PerNode != 1) {
		return fmt.Errorf("%s has a static port, but plan does not say that one copy fits on a node", w.Name)
	}
	return nil
}

func oneOf(t *rapid.T, label string, choices ...string) string {
	return rapid.SampledFrom(choices).Draw(t, label)
}

// drawJob makes a job that asks for no number twice, which Nomad itself would refuse.
func drawJob(t *rapid.T) string {
	var static, dynamic, options, services []string
	drawOptions := func(i int, key string) {
		text := oneOf(t, "range", "", "", "range=game", "range=mesh", "range=pods", "range=default", "range=none") + "," +
			oneOf(t, "option", "", "", "", fmt.Sprint("host=705", i), fmt.Sprint("host=400", i), "target=90", "protocol=udp", fmt.Sprint("alias=x", i), "count=2", "prot=udp")
		options = append(options, fmt.Sprintf(`"berth_port_%s":%q`, key, text))
	}
	for i, label := range []string{"a", "b-c"}[:rapid.IntRange(0, 2).Draw(t, "ports")] {
		port := fmt.Sprintf(`{"Label":%q,"To":%s,"HostNetwork":%q`, label, oneOf(t, "to", "0", "80"), oneOf(t, "network", "", "", "default", "mesh", "game", "private"))
		if number := oneOf(t, "static", "", "", "701", "2501", "901", "401"); number != "" {
			static = append(static, fmt.Sprintf(`%s,"Value":%s%d}`, port, number, i))
		} else {
			dynamic = append(dynamic, port+"}")
		}
		if key := oneOf(t, "key", "", "", label, strings.ToUpper(label), "other"+label); key != "" {
			drawOptions(i, key)
		}
	}
	if ref := oneOf(t, "sidecar", "no", "no", "", "", "a", "side", "21111", "25050", "4050", "70000", "${meta.port}"); ref != "no" {
		services = append(services, fmt.Sprintf(`{"Name":"web","Connect":{"SidecarService":{"Port":%q}}}`, ref))
		if key := oneOf(t, "key", "", "", "connect_proxy_web"); key != "" {
			drawOptions(2, key)
		}
	}
	list := func(items []string) string { return strings.Join(items, ",") }
	return jobText("j", `"Meta":{`+list(options)+`}`, `"Services":[`+list(services)+`]`,
		fmt.Sprintf(`"Networks":[{"Mode":%q,"ReservedPorts":[%s],"DynamicPorts":[%s]}]`, oneOf(t, "mode", "bridge", "bridge", "cni/x", "host", ""), list(static), list(dynamic)))
}

func TestPlanAgreesOnGeneratedJobs(t *testing.T) {
	for name, ranges := range agreedRanges() {
		t.Run(name, func(t *testing.T) {
			c := &comparison{Rewriter: newRewriter(t, servertest.Start(t), ranges), t: t}
			rapid.Check(t, func(rt *rapid.T) {
				for range 10 {
					text := []byte(drawJob(rt))
					if err := c.compare(text, text); err != nil {
						rt.Fatalf("%s\n%v", text, err)
					}
				}
			})
			if c.refused == 0 || c.compared == 0 {
				t.Errorf("compared %d refusals and %d ports", c.refused, c.compared)
			}
		})
	}
}

func TestPlanAgreesOnTheCorpus(t *testing.T) {
	files, err := filepath.Glob(filepath.Join(lab.Shared(t, "corpus/nomad"), "*.nomad"))
	must(t, err)
	for name, ranges := range agreedRanges() {
		t.Run(name, func(t *testing.T) {
			c := &comparison{Rewriter: newRewriter(t, servertest.Start(t), ranges), t: t}
			for _, file := range files {
				hcl, err := os.ReadFile(file)
				must(t, err)
				parsed, err := os.ReadFile(file + ".json")
				must(t, err)
				for _, text := range [][]byte{hcl, parsed} {
					if err := c.compare(text, parsed); err != nil {
						t.Errorf("%s: %v", file, err)
					}
				}
			}
			if c.compared < len(files) {
				t.Errorf("only %d ports of %d jobs were compared", c.compared, len(files))
			}
		})
	}
}
