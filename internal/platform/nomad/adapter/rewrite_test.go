package adapter

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/nomadtest"
	"github.com/berth/berth/internal/testkit/servertest"
)

const usualRanges = `
  - {name: game, ports: 7000-7001}
  - {name: sidecar, ports: 21000-21255}
  - {name: mesh, ports: 25000-25099, managedBy: nomad, network: 10.2.0.0/24}
  - {name: pods, ports: 9000-9099, managedBy: agones}`

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func rangesOf(t testing.TB, items string) []api.Range {
	t.Helper()
	file, err := config.Parse("berth.yaml", []byte("ranges:"+items))
	must(t, err)
	return file.Ranges
}

func newRewriter(t *testing.T, server *servertest.Server, ranges string) Rewriter {
	file, err := config.Parse("berth.yaml", []byte("ranges:"+ranges))
	must(t, err)
	r := Rewriter{Berth: server.Client, Ranges: file.Ranges, Cluster: DefaultCluster}
	_, err = server.Client.Apply(t.Context(), api.Apply{Ranges: r.Ranges, Sources: file.Sources})
	must(t, err)
	return r
}

// jobText is a job whose one group has these fields.
func jobText(id string, fields ...string) string {
	return fmt.Sprintf(`{"Job":{"ID":%q,"Namespace":"default","TaskGroups":[{"Name":"g",%s}]}}`, id, strings.Join(fields, ","))
}

func bridge(static, dynamic string) string {
	return fmt.Sprintf(`"Networks":[{"Mode":"bridge","ReservedPorts":[%s],"DynamicPorts":[%s]}]`, static, dynamic)
}

func meshed(port string) string {
	return fmt.Sprintf(`"Services":[{"Name":"web","Connect":{"SidecarService":{"Port":%q}}}]`, port)
}

func meta(label, options string) string {
	return fmt.Sprintf(`"Meta":{"berth_port_%s":%q}`, label, options)
}

// rewrite also checks that a second rewrite changes nothing.
func rewrite(t *testing.T, r Rewriter, text string) (*Job, Report, error) {
	t.Helper()
	j, err := ParseJob([]byte(text), "")
	must(t, err)
	report, err := r.Rewrite(t.Context(), j)
	if err != nil {
		return nil, report, err
	}
	must(t, j.refresh(j.view.Namespace))
	again, err := ParseJob(textOf(t, j), "")
	must(t, err)
	second, err := r.Rewrite(t.Context(), again)
	if must(t, err); len(second.Changes) > 0 || string(textOf(t, again)) != string(textOf(t, j)) {
		t.Fatalf("a second rewrite says %q, and turns\n%s\ninto\n%s", second.Changes, textOf(t, j), textOf(t, again))
	}
	return j, report, nil
}

func textOf(t *testing.T, j *Job) []byte {
	text, err := json.Marshal(j)
	must(t, err)
	return text
}

// summary gives the first group's ports as LABEL=STATIC>TO@NETWORK, then the
// label that each sidecar's client would come to.
func summary(j *Job) string {
	var parts []string
	g := j.view.TaskGroups[0]
	for _, p := range g.Networks[0].ports() {
		parts = append(parts, strings.TrimSuffix(fmt.Sprintf("%s=%d>%d@%s", p.Label, p.Value, p.To, p.HostNetwork), "@"))
	}
	for _, s := range g.Services {
		if ref := s.Connect.SidecarService.Port; strings.HasPrefix(ref, "${") {
			parts = append(parts, "via:"+j.view.scope(g).Expand(ref, ""))
		}
	}
	return strings.Join(parts, " ")
}

func TestRewrite(t *testing.T) {
	const http, onHost = `{"Label":"http","To":80}`, `"Networks":[{"DynamicPorts":[{"Label":"http"}]}]`
	server := servertest.Start(t)
	r := newRewriter(t, server, usualRanges)
	for _, tc := range []struct {
		name   string
		fields []string
		// want is the summary, or "!" and part of the error.
		want, warning string
		reserved      int
	}{
		{"a number", []string{bridge("", ""), meshed("21111")}, "connect-proxy-web=21111>21111 via:connect-proxy-web", "", 1},
		{"the label of a static port", []string{bridge(`{"Label":"side","Value":21112,"To":-1}`, ""), meshed("side")}, "side=21112>21112 via:side", "", 1},
		{"a static port with the usual label", []string{bridge(`{"Label":"connect-proxy-web","Value":21112,"To":8443}`, ""), meshed("")}, "connect-proxy-web=21112>8443 via:connect-proxy-web", "", 1},
		{"no port", []string{bridge("", http), meshed("")}, "connect-proxy-web=21000>21000 http=0>80 via:connect-proxy-web", "", 1},
		{"a job that stock Nomad stored", []string{bridge("", `{"Label":"21111","To":-1,"HostNetwork":"default"}`), meshed("21111")}, "connect-proxy-web=21111>21111 via:connect-proxy-web", "", 1},
		{"a number in no range", []string{bridge("", ""), meshed("8443")}, "connect-proxy-web=8443>8443 via:connect-proxy-web", "open to anyone", 0},
		{"a number in a range with an address", []string{bridge("", ""), meshed("25001")}, "connect-proxy-web=25001>25001@mesh via:connect-proxy-web", "", 0},
		{"a sidecar in a range with an address", []string{`"Count":3`, bridge("", ""), meshed(""), meta("connect_proxy_web", "range=mesh")}, "connect-proxy-web=0>-1@mesh", "", 0},
		{"copies and canaries", []string{`"Count":2,"Update":{"Canary":1}`, bridge("", ""), meshed("")}, "connect-proxy-web=21000>21000 via:connect-proxy-web", "count = 2 and canary = 1 need 3 nodes", 1},
		{"a forwarded port", []string{bridge("", http), meta("http", "range=game")}, "http=0>80", "", 0},
		{"a port in a range with an address", []string{onHost, meta("http", "range=mesh")}, "http=0>0@mesh", "", 0},
		{"a fixed port in host mode", []string{onHost, meta("http", "host=7001")}, "http=7001>0", "", 1},
		{"a sidecar in host mode", []string{onHost, meshed("")}, "http=0>0", "bridge or CNI mode", 0},
		{"options in a task's meta", []string{onHost, `"Tasks":[{"Name":"t",` + meta("http", "range=mesh") + `}]`}, "http=0>0", "no effect", 0},
		{"forwarding in host mode", []string{onHost, meta("http", "range=game")}, "!no address to forward", "", 0},
		{"an unknown range", []string{bridge("", http), meshed(""), meta("http", "range=nope")}, `!there is no range "nope"`, "", 0},
		{"an unknown port", []string{bridge("", http), meta("htp", "range=game")}, "!berth_port_htp names no port", "", 0},
		{"a wrong option", []string{bridge("", http), meta("http", "rnage=game")}, `!unknown key "rnage"`, "", 0},
		{"a block", []string{bridge("", http), meta("http", "range=game,count=2")}, "!takes no count", "", 0},
		{"another system's range", []string{bridge("", http), meta("http", "range=pods")}, "!agones picks", "", 0},
		{"two numbers", []string{bridge("", ""), meshed("21111"), meta("connect-proxy-web", "host=21112")}, "!both 21112 and 21111", "", 0},
		{"a number outside its range", []string{bridge("", ""), meshed("21111"), meta("connect-proxy-web", "range=game")}, "!outside range", "", 0},
		{"a number past the last", []string{bridge("", ""), meshed("70000")}, "!between 1 and 65535", "", 0},
		{"a label that only a client knows", []string{bridge("", ""), meshed("${meta.port}")}, "!only a client", "", 0},
	} {
		t.Run(tc.name, func(t *testing.T) {
			j, report, err := rewrite(t, r, jobText("j", tc.fields...))
			if part, refused := strings.CutPrefix(tc.want, "!"); refused {
				if err == nil || !strings.Contains(err.Error(), part) {
					t.Errorf("got %v, want an error with %q", err, part)
				}
			} else if must(t, err); summary(j) != tc.want {
				t.Errorf("got %s, want %s", summary(j), tc.want)
			}
			if got := strings.Join(report.Warnings, "\n"); !strings.Contains(got, tc.warning) || (got == "") != (tc.warning == "") {
				t.Errorf("got warnings %q, want %q", got, tc.warning)
			}
			held, err := server.Client.Reservations(t.Context())
			if must(t, err); len(held) != tc.reserved {
				t.Errorf("got reservations %+v, want %d", held, tc.reserved)
			}
			for _, res := range held {
				must(t, server.Client.Unreserve(t.Context(), res.Name))
			}
		})
	}
}

func TestTheDefaultRangesMayHaveAddresses(t *testing.T) {
	r := Rewriter{Ranges: rangesOf(t, `
  - {name: default, ports: 26000-26099, managedBy: nomad, network: 10.3.0.0/24}
  - {name: sidecar, ports: 25000-25099, managedBy: nomad, network: 10.2.0.0/24}`)}
	j, report, err := rewrite(t, r, jobText("j", bridge("", `{"Label":"a"},{"Label":"b","HostNetwork":"private"}`), meshed("")))
	if must(t, err); summary(j) != "b=0>0@private a=0>0@berth-default connect-proxy-web=0>-1@sidecar" || len(report.Warnings) != 1 {
		t.Errorf("got %s and %+v", summary(j), report)
	}
}

func TestUnknownFieldsAndDigitsSurvive(t *testing.T) {
	text := `{"PreserveCounts":true,"Job":{"ID":"j","Future":{"big":18446744073709551615123,"fine":0.10000000000000000001,"text":"<&>"},"TaskGroups":[{"Name":"g",` +
		`"Networks":[{"Mode":"bridge","Later":[null],"DynamicPorts":[{"Label":"connect-proxy-web","To":-1,"Novel":1e400}]}],` + meshed("") + `}]}}`
	j, _, err := rewrite(t, newRewriter(t, servertest.Start(t), usualRanges), text)
	must(t, err)
	nomadtest.OnlyPortsDiffer(t, []byte(text), textOf(t, j))
	if !strings.Contains(string(textOf(t, j)), `"Novel":1e400,"To":21000`) {
		t.Errorf("the moved port lost a field: %s", textOf(t, j))
	}
}

func TestParseJobRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"ID\": oops}":                        "line 2",
		`{"ID":"a"} {"ID":"b"}`:                   "one job at a time",
		`{"job":{"web":{"group":{}}}}`:            "has no ID",
		`{"ID":"a","TaskGroups":[{"Count":"2"}]}`: "Count cannot be a JSON string",
	} {
		if _, err := ParseJob([]byte(text), ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestANumberLastsAndIsKeptFromOthers(t *testing.T) {
	server := servertest.Start(t)
	r := newRewriter(t, server, usualRanges)
	server.AddNode(t, "n1", "10.0.0.1")
	number := func(id, port string) int {
		j, _, err := rewrite(t, r, jobText(id, bridge("", ""), meshed(port)))
		must(t, err)
		return j.view.TaskGroups[0].Networks[0].ReservedPorts[0].Value
	}
	if got := []int{number("a", ""), number("b", ""), number("a", ""), number("a", "21111"), number("b", "")}; !slices.Equal(got, []int{21000, 21001, 21000, 21111, 21001}) {
		t.Errorf("got %v", got)
	}
	if _, _, err := rewrite(t, r, jobText("c", bridge("", ""), meshed("21111"))); api.CodeOf(err) != api.CodePortTaken || !strings.Contains(err.Error(), "nomad.a.") {
		t.Errorf("another job's number: %v", err)
	}

	var racing sync.WaitGroup
	got := make([]int, 24)
	for i := range got {
		racing.Go(func() {
			if i%2 == 0 {
				j, _ := ParseJob([]byte(jobText(fmt.Sprint("job", i), bridge("", ""), meshed(""))), "")
				if _, err := r.Rewrite(t.Context(), j); err == nil && j.refresh("") == nil {
					got[i] = j.view.TaskGroups[0].Networks[0].ReservedPorts[0].Value
				}
			} else if c, err := server.Client.PutClaim(t.Context(), api.Claim{Name: fmt.Sprint("c", i), Node: "n1", Ports: []api.Port{{Range: "sidecar"}}}); err == nil {
				got[i] = int(c.Ports[0].HostPort)
			}
		})
	}
	racing.Wait()
	if slices.Sort(got); got[0] < 21002 || len(slices.Compact(slices.Clone(got))) != len(got) {
		t.Errorf("racing rewrites and claims got %v", got)
	}
}

func TestReservingNamesTheTokenThatItTakes(t *testing.T) {
	server := servertest.StartWith(t, servertest.Options{AdminSecret: strings.Repeat("s", 40)})
	r := newRewriter(t, server, usualRanges)
	as := func(name string, role api.Role) (Report, error) {
		r.Berth = server.ClientFor(t, server.Token(t, api.Token{Name: name, Role: role}))
		_, report, err := rewrite(t, r, jobText("j", bridge("", ""), meshed("")))
		return report, err
	}
	if _, err := as("dashboard", api.RoleReader); err == nil || !strings.Contains(err.Error(), "adapter token") {
		t.Errorf("a reader: %v", err)
	}
	_, err := as("first", api.RoleAdapter)
	must(t, err)
	if report, err := as("second", api.RoleAdapter); err != nil || !strings.Contains(fmt.Sprint(report.Warnings), `21000 is reserved for this job by token "first"`) {
		t.Errorf("another adapter: %+v, %v", report, err)
	}
}

func TestPlanUnderstandsARewrittenJob(t *testing.T) {
	j, _, err := rewrite(t, newRewriter(t, servertest.Start(t), usualRanges), jobText("j", bridge("", ""), meshed("21111")))
	must(t, err)
	stored := strings.Replace(string(textOf(t, j)), `"DynamicPorts":[]`, `"DynamicPorts":[{"Label":"${NOMAD_META_berth_sidecar_web}","To":-1}]`, 1)
	for _, text := range []string{string(textOf(t, j)), stored} {
		set, err := manifest.Read("j.json", []byte(text), manifest.Options{})
		must(t, err)
		if w := set.Workloads[0]; len(w.Ports) != 1 || w.Ports[0].HostPort != 21111 || !w.Ports[0].Sidecar || len(w.Findings)+len(set.Findings)+len(w.Labels) > 0 {
			t.Errorf("%s is read as %+v", text, set)
		}
	}
}

func TestCorpusChangesOnlyInItsPorts(t *testing.T) {
	files, err := filepath.Glob(filepath.Join(lab.Shared(t, "corpus/nomad"), "*.json"))
	must(t, err)
	r, changed := newRewriter(t, servertest.Start(t), usualRanges), 0
	for _, file := range append(files, lab.Shared(t, "cases/count-dash.json")) {
		t.Run(filepath.Base(file), func(t *testing.T) {
			text, err := os.ReadFile(file)
			must(t, err)
			j, report, err := rewrite(t, r, string(text))
			must(t, err)
			nomadtest.OnlyPortsDiffer(t, text, textOf(t, j))
			changed += len(report.Changes)
		})
	}
	if changed < 10 {
		t.Errorf("only %d ports changed in %d jobs", changed, len(files))
	}
}

func TestClientConfig(t *testing.T) {
	for ranges, want := range map[string]string{
		` []`:                                                "20000-32000",
		` [{name: sidecar, ports: 21000-21255}]`:             "21256-32000",
		` [{name: a, ports: 20000-31900}]`:                   "1024-19999",
		` [{name: a, ports: 1000-65535}]`:                    "no number above 1023",
		` [{name: a, ports: 22000-22999, managedBy: nomad}]`: "22000-22999",
		` [{name: a, ports: 7000-7099, managedBy: nomad, network: 10.2.0.0/24}, {name: b, ports: 21000-21255}]`:                             "7000-20999",
		` [{name: a, ports: "7000-7099,9000", managedBy: nomad}, {name: b, ports: 8000-8099}]`:                                              `range "b" (8000-8099) lies in between`,
		` [{name: a, ports: 7000, managedBy: nomad, network: 10.2.0.0/24}, {name: b, ports: 7001, managedBy: nomad, network: 10.2.0.0/16}]`: "share network",
	} {
		c, err := NewClientConfig(rangesOf(t, ranges))
		if err == nil && c.Dynamic.String() != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %s and %v, want %s", ranges, c.Dynamic, err, want)
		}
	}
}
