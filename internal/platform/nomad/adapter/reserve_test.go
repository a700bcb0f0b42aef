package adapter

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/manifest"
	"github.com/berth/berth/internal/plan"
	"github.com/berth/berth/internal/testkit/servertest"
)

func constrained(attribute, operand, value string) string {
	return fmt.Sprintf(`"Constraints":[{"LTarget":%q,"Operand":%q,"RTarget":%q}]`, attribute, operand, value)
}

// pinned is a job whose sidecar has 21111, with one more field of the job.
func pinned(id, field string) string {
	return strings.Replace(jobText(id, bridge("", ""), meshed("21111")), `"TaskGroups"`, field+`,"TaskGroups"`, 1)
}

func TestJobsThatCannotMeetHaveOneNumber(t *testing.T) {
	server := servertest.Start(t)
	r := newRewriter(t, server, usualRanges)
	const class, anywhere = "${node.class}", `"Priority":50`
	edge := constrained(class, "=", "edge")
	for _, c := range []struct {
		a, b  string
		apart bool
	}{
		{edge, constrained(class, "=", "core"), true},
		{edge, constrained("core", "is", class), true},
		{edge, constrained(class, "!=", "edge"), true},
		{constrained("${meta.dmz}", "is_set", ""), constrained("${meta.dmz}", "is_not_set", ""), true},
		{`"Datacenters":["a","b"]`, `"Datacenters":["c"]`, true},
		{`"NodePool":"gpu"`, anywhere, true},
		{edge, edge, false},
		{edge, anywhere, false},
		{edge, constrained(class, "regexp", "core"), false},
		{edge, constrained(class, "=", "${meta.class}"), false},
		{`"Datacenters":["a","b"]`, `"Datacenters":["b"]`, false},
		{`"Datacenters":["a*"]`, `"Datacenters":["ab"]`, false},
		{`"NodePool":"gpu"`, `"NodePool":"all"`, false},
	} {
		_, first, err := rewrite(t, r, pinned("a", c.a))
		must(t, err)
		_, second, err := rewrite(t, r, pinned("b", c.b))
		if c.apart && err != nil || !c.apart && api.CodeOf(err) != api.CodePortTaken {
			t.Errorf("%s beside %s: got %v", c.b, c.a, err)
		}
		must(t, r.Undo(t.Context(), first))
		must(t, r.Undo(t.Context(), second))

		var both manifest.Set
		for name, text := range map[string]string{"a.json": pinned("a", c.a), "b.json": pinned("b", c.b)} {
			set, err := manifest.Read(name, []byte(text), manifest.Options{})
			must(t, err)
			both.Workloads = append(both.Workloads, set.Workloads...)
		}
		if findings := fmt.Sprint(plan.Make(r.Ranges, both).Findings); strings.Contains(findings, "cannot share a node") == c.apart {
			t.Errorf("%s beside %s: plan says %s", c.b, c.a, findings)
		}
	}
}

func TestConstraintsAreReadFromHCL(t *testing.T) {
	set, err := manifest.Read("j.nomad", []byte(`
job "j" {
  datacenters = ["a"]
  node_pool   = "gpu"
  constraint {
    attribute = "${node.class}"
    value     = "edge"
  }
  group "g" {
    network {
      port "http" {}
    }
    constraint {
      attribute = "${meta.rack}"
      regexp    = "r.*"
    }
    task "t" {
      constraint {
        attribute = "${meta.zone}"
        operator  = "!="
        value     = "dmz"
      }
    }
  }
}`), manifest.Options{})
	must(t, err)
	want := api.Constraints{"${node.datacenter}": {In: []string{"a"}}, "${node.pool}": {In: []string{"gpu"}}, "${node.class}": {In: []string{"edge"}}, "${meta.zone}": {NotIn: []string{"dmz"}}}
	if got := set.Workloads[0].Only; !got.Equal(want) {
		t.Errorf("got %v", got)
	}
}

func TestANumberOfTwoGroupsIsKeptOnTheNodesOfBoth(t *testing.T) {
	r := newRewriter(t, servertest.Start(t), usualRanges)
	in := func(class string) string { return constrained("${node.class}", "=", class) }
	second := `{"Name":"h",` + strings.Join([]string{in("core"), bridge("", ""), meshed("21111")}, ",") + `},`
	_, report, err := rewrite(t, r, strings.Replace(jobText("a", in("edge"), bridge("", ""), meshed("21111")), `"TaskGroups":[`, `"TaskGroups":[`+second, 1))
	if must(t, err); len(report.made) != 1 {
		t.Errorf("it made %+v", report.made)
	}
	for class, want := range map[string]api.Code{"edge": api.CodePortTaken, "core": api.CodePortTaken, "batch": ""} {
		if _, _, err := rewrite(t, r, pinned("of-"+class, in(class))); api.CodeOf(err) != want {
			t.Errorf("on %s: got %v", class, err)
		}
	}
	// A job cannot move in beside the other either, nor be told by a plan that it could.
	for _, r.DryRun = range []bool{false, true} {
		if _, _, err := rewrite(t, r, pinned("of-batch", in("edge"))); api.CodeOf(err) != api.CodePortTaken {
			t.Errorf("with DryRun %t: got %v", r.DryRun, err)
		}
	}
}

func TestTheNumberOfAJobThatNeverArrivedIsFreedInTime(t *testing.T) {
	f := start(t)
	f.rewriter.Submits = true
	f.rewritten("")
	f.submit("east")
	f.expectReserved(21000)
	held, err := f.berth.Client.Reservations(t.Context())
	must(t, err)
	old := held[0]
	if old.Created = old.Created.Add(-time.Minute); !isDue(old) {
		t.Errorf("%+v is not due", old)
	}
	if delete(old.Labels, submittedLabel); isDue(old) {
		t.Error("that of a job which was only rewritten is due")
	}
}

// Nomad's auto_revert, for one, goes round the proxy.
func TestDoctorFindsAJobWithAnothersNumber(t *testing.T) {
	f := start(t)
	j := f.rewritten("21111")
	held, err := f.berth.Client.Reservations(t.Context())
	must(t, err)
	must(t, f.berth.Client.Unreserve(t.Context(), held[0].Name))
	_, _, err = rewrite(t, f.rewriter, jobText("other", bridge("", ""), meshed("21111")))
	must(t, err)
	f.submit("east", j)
	f.place(string(textOf(t, j)), "connect-proxy-web:21111:21111")
	if findings, _ := doctor.NomadJobs(t.Context(), f.berth.Client); !strings.Contains(fmt.Sprint(findings), "its port 21111 cannot be reserved") {
		t.Errorf("got %v", findings)
	}
}
