package plan

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/manifest/model"
	kube "github.com/berth/berth/internal/platform/kube/manifest"
	"github.com/berth/berth/internal/testkit/lab"
)

func load(t *testing.T, path string) manifest.Set {
	t.Helper()
	set, err := manifest.Load(path, manifest.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func TestCases(t *testing.T) {
	file, err := config.Load(lab.Shared(t, "cases/berth.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	countDash := []string{
		"count-dash/count-api x1 | http tcp+udp dynamic in:default | connect-proxy-counting tcp dynamic in:sidecar sidecar",
		"count-dash/dashboard x1 | http tcp+udp fixed 9002 to:9002 | connect-proxy-dashboard tcp fixed 21111 in:sidecar sidecar",
	}
	for name, want := range map[string][]string{
		"gameserver.yaml":      {"arena x33 | default udp dynamic in:game | tool1 tcp dynamic in:tools | tool2 tcp dynamic in:tools | tool3 tcp dynamic in:tools"},
		"count-dash.nomad.hcl": slices.Concat(countDash, []string{"59 warning unguarded_port", "72 warning nomad_ignores_sidecar_port"}),
		"count-dash.json":      slices.Concat(countDash, []string{"244 warning unguarded_port", "304 warning nomad_ignores_sidecar_port"}),
		"rollout.yaml":         {"bug-demo | http=metrics tcp none to:8080", "22 warning duplicate_port"},
		"marathon-apps.json": {
			"/bridged x1000 | http tcp dynamic to:80 service:10001 in:default",
			"/per-task | http tcp none to:8080",
			"/mixed x500 | http tcp none to:80 service:10002 | https tcp dynamic to:443 service:10003 in:default | admin tcp dynamic to:9000 service:10004 in:default",
		},
	} {
		if got := summary(Make(file.Ranges, load(t, lab.Shared(t, "cases/"+name)))); !slices.Equal(got, want) {
			t.Errorf("%s: got\n%s\nwant\n%s", name, strings.Join(got, "\n"), strings.Join(want, "\n"))
		}
	}
}

func TestCorpusIsRead(t *testing.T) {
	for _, platform := range []string{"agones", "kubernetes", "marathon", "nomad", "rollouts"} {
		reader, err := manifest.NewReader(manifest.Options{})
		if err != nil {
			t.Fatal(err)
		}
		report := Make(api.DefaultRanges(), Gather(reader, []string{lab.Shared(t, "corpus/"+platform)}, nil, nil))
		if len(report.Workloads) == 0 {
			t.Errorf("%s has no workloads", platform)
		}
		for _, f := range report.Findings {
			if f.Code == model.Unreadable || f.Code == model.InvalidPort {
				t.Errorf("%s: %s", f.Source, f.Message)
			}
		}
	}
}

// nomadsPorts decodes, with none of the readers' code, the ports that Nomad
// itself found in a job.
func nomadsPorts(t *testing.T, path string) []string {
	type networks []struct {
		ReservedPorts, DynamicPorts []struct {
			Label, HostNetwork string
			Value, To          int
		}
	}
	var file struct {
		Job struct {
			ID         string
			TaskGroups []struct {
				Name     string
				Networks networks
				Tasks    []struct{ Resources struct{ Networks networks } }
			}
		}
	}
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	if err := json.Unmarshal(data, &file); err != nil {
		t.Fatal(err)
	}
	var ports []string
	for _, g := range file.Job.TaskGroups {
		for _, task := range g.Tasks {
			g.Networks = append(g.Networks, task.Resources.Networks...)
		}
		for _, n := range g.Networks {
			for _, p := range slices.Concat(n.ReservedPorts, n.DynamicPorts) {
				ports = append(ports, fmt.Sprintf("%s/%s %s %d %d %s", file.Job.ID, g.Name, p.Label, p.Value, max(p.To, 0), p.HostNetwork))
			}
		}
	}
	slices.Sort(ports)
	return ports
}

func TestCorpusAgreesWithNomad(t *testing.T) {
	jobs, err := filepath.Glob(filepath.Join(lab.Shared(t, "corpus/nomad"), "*.nomad"))
	if err != nil || len(jobs) == 0 {
		t.Fatalf("found %d jobs: %v", len(jobs), err)
	}
	for _, job := range jobs {
		want := nomadsPorts(t, job+".json")
		var proxies [2][]string
		for i, path := range []string{job, job + ".json"} {
			var got []string
			for _, w := range load(t, path).Workloads {
				for _, p := range w.Ports {
					line := fmt.Sprintf("%s %s %d %d %s", w.Name, p.Name, p.HostPort, p.TargetPort, p.HostNetwork)
					if p.Sidecar { // Nomad's server adds these later
						proxies[i] = append(proxies[i], line)
					} else {
						got = append(got, line)
					}
				}
			}
			if slices.Sort(got); !slices.Equal(got, want) {
				t.Errorf("%s: got %q, want %q", path, got, want)
			}
		}
		if !slices.Equal(proxies[0], proxies[1]) {
			t.Errorf("%s: the proxies' ports are %q in HCL and %q in JSON", job, proxies[0], proxies[1])
		}
	}
}

func TestCorpusValuesAreImported(t *testing.T) {
	for _, file := range []string{"agones-values.yaml", "agones-v1.40-values.yaml"} {
		name, data, err := ReadInput(lab.Shared(t, "corpus/agones/"+file), nil)
		if err != nil {
			t.Fatal(err)
		}
		if ranges, err := kube.ImportRanges(name, data); err != nil || len(ranges) != 1 || ranges[0].Ports.String() != "7000-8000" {
			t.Errorf("%s: got %+v, %v", file, ranges, err)
		}
	}
}

func TestPlanCases(t *testing.T) {
	file, err := config.Load(lab.Shared(t, "cases/plan/berth.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string][]model.Code{
		"compose.yaml":             {model.Unguarded},
		"unread-kind.yaml":         {model.Unguarded, model.DuplicatePort},
		"skipped-suffix":           {model.NotRead},
		"same-name.yaml":           {model.DuplicateName},
		"nomad-count.json":         {model.InvalidPort},
		"nomad-foreign-range.json": {model.RangeForbidden},
		"nomad-host-mode.json":     {model.InvalidPort},
		"pod-foreign-range.yaml":   {model.RangeForbidden},
		"pod-host-ip.yaml":         {model.InvalidPort},
		"two-host-ports.yaml":      {model.DuplicatePort},
		"hcl1-job.nomad":           {model.Unreadable},
		"templated-job.hcl":        {model.Unreadable},
		"chart-folder":             {model.SkippedTemplate},
		"self-rival":               nil,
		"yaml-as-hcl.yaml":         nil,
		"not-a-job.hcl":            nil,
		"loopback-open.yaml":       nil,
	} {
		reader, err := manifest.NewReader(manifest.Options{})
		if err != nil {
			t.Fatal(err)
		}
		report := Make(file.Ranges, Gather(reader, []string{lab.Shared(t, "cases/plan/"+name)}, nil, nil))
		var got []model.Code
		for _, f := range slices.Concat(report.Findings, report.Notes) {
			got = append(got, f.Code)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", name, got, want)
		}
	}
}

func TestFolderCases(t *testing.T) {
	t.Chdir(lab.Shared(t, "cases/folders"))
	file, err := config.Load("berth.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"quadlet":                         "6543 anyone (unguarded); unguarded_port",
		"overlay/prod":                    "6543 anyone (unguarded); unguarded_port",
		"override-adds-port/compose.yaml": "7100 10.1.0.0/24 (once claimed); 6543 anyone (unguarded); unguarded_port",
		"override-replaces-port":          "6543 this host only",
		"include-unset/compose.yaml":      "6543 anyone (unguarded); not_read; unguarded_port",
		"profiles":                        "7100 10.1.0.0/24 (once claimed); 7100 10.1.0.0/24 (once claimed)",
		"node-selectors":                  "7150 10.1.0.0/24; 7150 10.1.0.0/24",
		"same-service-name":               "7100 10.1.0.0/24 (once claimed); 7100 10.1.0.0/24 (once claimed); cannot_share_node",
		"swarm":                           "6543 anyone (unguarded); 80 anyone (once claimed); misplaced_option; unguarded_port",
		"thundernetes":                    " unknown (Thundernetes picks); unguarded_port",
		"nodeport":                        "30432 anyone (unguarded); unguarded_port",
		"values-in-a-string":              "not_read",
		"chart-strict":                    "not_read",
	} {
		reader, err := manifest.NewReader(manifest.Options{})
		if err != nil {
			t.Fatal(err)
		}
		report := Make(file.Ranges, Gather(reader, []string{name}, nil, nil))
		var got []string
		for _, w := range report.Workloads {
			for _, p := range w.Ports {
				got = append(got, p.HostPorts()+" "+p.Audience)
			}
		}
		for _, f := range report.Findings {
			got = append(got, string(f.Code))
		}
		if strings.Join(got, "; ") != want {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}
