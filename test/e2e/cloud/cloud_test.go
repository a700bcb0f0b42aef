//go:build e2e && linux

package cloud_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/cloudtest"
	"github.com/berth/berth/internal/testkit/lab"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func has(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("no %q in:\n%s", part, text)
	}
	return nil
}

const ranges = `sources: {long: {file: long.txt}}
ranges:
  - {name: game, ports: 7000-7099, protocol: udp, allow: [any]}
  - {name: tools, ports: 7100-7199, protocol: tcp, allow: [%s]}
`

// site is a server, the agent of node n1 with the claim arena, and a cloud.
type site struct {
	*lab.Host
	cloud
	t      testing.TB
	dir    string
	server *lab.Process
}

func newSite(t testing.TB, start func(testing.TB, *lab.Host) cloud) *site {
	s := &site{Host: isolatedHost(t), t: t, dir: t.TempDir()}
	s.cloud = start(t, s.Host)
	s.startServer("data")
	must(t, os.WriteFile(s.dir+"/long.txt", []byte("11.0.0.1\n"), 0o600))
	must(t, s.apply("10.1.0.0/24"))
	s.Start(lab.Build(t, "./cmd/berth"), "agent", "--node", "n1", "--address", "10.0.0.1", "--data", s.dir+"/agent").Await("agent ready")
	s.berth("claim", "arena", "--node", "n1", "--port", "debug,range=tools,host=7100")
	must(t, os.WriteFile(s.dir+"/token", []byte(s.berth("token", "create", "cloud", "--role", "adapter")), 0o600))
	return s
}

func (s *site) startServer(data string) {
	s.server = s.Start(lab.Build(s.t, "./cmd/berth"), "server", "--data", filepath.Join(s.dir, data))
	s.server.Await("msg=ready")
}

func (s *site) berth(args ...string) string {
	s.t.Helper()
	return s.Run(lab.Build(s.t, "./cmd/berth"), args...)
}

// try returns what a command prints, and why it fails if it does.
func (s *site) try(args ...string) string {
	out, err := s.Output(lab.Build(s.t, "./cmd/berth"), args...)
	return fmt.Sprint(out, err)
}

func (s *site) apply(allow string, flags ...string) error {
	must(s.t, os.WriteFile(s.dir+"/berth.yaml", fmt.Appendf(nil, ranges, allow), 0o600))
	_, err := s.Output(lab.Build(s.t, "./cmd/berth"), append([]string{"apply", "-f", s.dir + "/berth.yaml"}, flags...)...)
	return err
}

func (s *site) adapterArgs(more ...string) []string {
	return slices.Concat(s.args(), []string{"--cluster", "prod", "--token-file", s.dir + "/token", "--poll", "500ms"}, more)
}

func (s *site) launch(more ...string) *lab.Process {
	return s.Start(lab.Build(s.t, "./cmd/berth-cloud"), s.adapterArgs(more...)...)
}

// startAdapter returns once the servers know of it, and so wait for it.
func (s *site) startAdapter(more ...string) *lab.Process {
	p := s.launch(more...)
	p.Await("in step with")
	return p
}

// differs says how the cloud's rules differ from those of the range game and some more. It leaves out when grants end.
func (s *site) differs(more ...string) error {
	got, want := s.rules(), append(more, "udp 7000-7099 0.0.0.0/0 berth:prod range game", "udp 7000-7099 ::/0 berth:prod range game")
	for i, line := range got {
		got[i], _, _ = strings.Cut(line, " until ")
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		return fmt.Errorf("the cloud has\n%s\nand not\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	return nil
}

func tools(source string) string { return "tcp 7100-7199 " + source + " berth:prod range tools" }

const (
	visitor = "tcp 7100 203.0.113.7/32 berth:prod grant visit"
	theirs  = "tcp 0-65535 198.51.100.0/24 theirs"
	patient = "--wait=60s"
)

func (s *site) allow(lasts string) {
	s.t.Helper()
	s.berth("allow", "arena:debug", "--name", "visit", "--from", "203.0.113.7", "--for", lasts, patient)
}

func TestTheCloudIsKeptInStep(t *testing.T) {
	for name, start := range clouds() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, start)
			s.open("198.51.100.0/24")
			dry := s.Run(lab.Build(t, "./cmd/berth-cloud"), s.adapterArgs("--dry-run")...)
			if must(t, has(dry, "+ 7100-7199/tcp from 10.1.0.0/24 (range tools)\n")); s.Calls().Writes > 0 || strings.Count(dry, "\n") != 3 {
				t.Fatalf("the dry run made %d writes, and printed:\n%s", s.Calls().Writes, dry)
			}
			adapter := s.startAdapter()
			must(t, s.differs(theirs, tools("10.1.0.0/24")))
			must(t, has(s.Run(lab.Build(t, "./cmd/berth-cloud"), s.adapterArgs("--dry-run")...), "Nothing would change"))
			must(t, has(s.berth("adapters"), `which is not Berth's, lets 198.51.100.0/24 reach 7100-7199/tcp of range "tools"`))
			must(t, has(s.try("doctor", "-o", "json"), "cloud_rule_wider"))

			s.spoil("10.1.0.0/24")
			lab.Eventually(t, "the repair", func() error { return s.differs(theirs, tools("10.1.0.0/24")) })

			// Each command returns only once the cloud has its change, however troubled that is.
			s.SetFaults(cloudtest.Faults{ThrottleEvery: 11, Paged: true, Late: 2, Slow: 2})
			s.allow("1h")
			must(t, s.differs(theirs, tools("10.1.0.0/24"), visitor))
			must(t, has(s.berth("explain", "n1:7100", "--from", "203.0.113.7"), "lets it in, for grant visit"))
			before := s.rules()
			if s.allow("2h"); slices.Equal(s.rules(), before) {
				t.Errorf("the rule has its old end: %v", before)
			}
			must(t, s.apply("10.1.0.0/25, 192.0.2.0/24", patient))
			must(t, s.differs(theirs, tools("10.1.0.0/25"), tools("192.0.2.0/24"), visitor))
			s.berth("grants", "remove", "visit", patient)
			must(t, s.differs(theirs, tools("10.1.0.0/25"), tools("192.0.2.0/24")))
			if s.Calls().Throttled == 0 {
				t.Error("no call was throttled")
			}

			// While the cloud answers nothing, a grant is not called open.
			s.SetFaults(cloudtest.Faults{ThrottleEvery: 1})
			must(t, has(s.try("allow", "arena:debug", "--name", "visit", "--from", "203.0.113.7", "--for", "1h", "--wait=200ms"), "not enforced on 1 of 1 nodes"))
			lab.Eventually(t, "the report", func() error { return has(s.berth("grants"), "Limit") })
			s.SetFaults(cloudtest.Faults{})
			s.allow("1h")

			// 70 networks pass the quota at AWS, and 5,100 the size of a rule at Google. What closes still does.
			var long strings.Builder
			for i := range map[string]int{"aws": 70, "gcp": 5100}[name] {
				fmt.Fprintf(&long, "11.%d.%d.1\n", i/256, i%256)
			}
			must(t, os.WriteFile(s.dir+"/long.txt", []byte(long.String()), 0o600))
			must(t, s.apply("10.1.0.0/25, 192.0.2.0/24")) // the list is whole before a range has it
			must(t, s.apply("10.1.0.0/25, long"))
			lab.Eventually(t, "the refusal", func() error {
				return errors.Join(has(s.berth("adapters"), "range tools is refused: "), s.differs(theirs, tools("10.1.0.0/25"), visitor))
			})
			if status := adapter.Stop(); status != 0 {
				t.Errorf("it ended with %d", status)
			}
			must(t, s.differs(theirs, tools("10.1.0.0/25"), visitor))
		})
	}
}

func TestOlderDataOpensNothingAndGrantsEndWithoutServers(t *testing.T) {
	t.Parallel()
	s := newSite(t, startGoogle)
	adapter, g := s.startAdapter(), s.cloud.(*google)
	s.server.Stop()
	s.Run("cp", "-a", s.dir+"/data", s.dir+"/older")
	s.startServer("data")
	must(t, s.apply("10.1.0.0/25", patient))
	s.allow("1h")
	adapter.Stop()
	s.server.Stop()

	s.startServer("older")
	adapter = s.launch()
	adapter.Await("came from data that these servers lack")
	must(t, s.differs(tools("10.1.0.0/25"), visitor))
	adapter.Stop()
	s.server.Stop()

	g.Change(func(rules map[string]cloudtest.GoogleRule) {
		for name, r := range rules {
			r.Description = regexp.MustCompile(`until \d+`).ReplaceAllString(r.Description, "until 2001")
			rules[name] = r
		}
	})
	s.launch().Await("cannot follow the servers")
	must(t, s.differs(tools("10.1.0.0/25")))
}

func TestTwoClustersShareAProject(t *testing.T) {
	t.Parallel()
	s := newSite(t, startGoogle)
	s.startAdapter()
	// The second cluster has a host of its own, and a way into the same project.
	other := newSite(t, func(t testing.TB, h *lab.Host) cloud {
		g := startGoogle(t, h).(*google)
		g.Google = s.cloud.(*google).Google
		g.url = serve(t, h, g.Google)
		return g
	})
	must(t, other.apply("192.0.2.0/24"))
	clashing := other.launch()
	clashing.Await("give each its own --cluster")
	clashing.Stop()
	must(t, s.differs(tools("10.1.0.0/24")))
	other.startAdapter("--cluster", "prod-eu", "--target-tag", "eu")
	must(t, s.apply("10.1.0.0/25", patient))
	const eu = " berth:prod-eu range "
	must(t, s.differs(tools("10.1.0.0/25"), "tcp 7100-7199 192.0.2.0/24"+eu+"tools", "udp 7000-7099 0.0.0.0/0"+eu+"game", "udp 7000-7099 ::/0"+eu+"game"))
}

func TestAGrantPastGooglesQuotaIsRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t, startGoogle)
	s.startAdapter()
	g := s.cloud.(*google)
	g.Change(func(rules map[string]cloudtest.GoogleRule) {
		for i := len(rules); i < 100; i++ {
			rules[fmt.Sprint("filler-", i)] = cloudtest.GoogleRule{Name: fmt.Sprint("filler-", i)}
		}
	})
	s.berth("allow", "arena:debug", "--name", "visit", "--from", "203.0.113.7", "--for", "1h")
	lab.Eventually(t, "the refusal", func() error { return has(s.berth("grants"), "QUOTA_EXCEEDED") })
	g.Change(func(rules map[string]cloudtest.GoogleRule) { delete(rules, "filler-99") })
	lab.Eventually(t, "the grant", func() error { return s.differs(tools("10.1.0.0/24"), visitor) })
}

func TestWrongUsageIsRefusedBeforeAnyCall(t *testing.T) {
	h := isolatedHost(t)
	for args, want := range map[string]string{
		"aws":                         "security-group",
		"aws --security-group nodes":  "is not an ID",
		"aws --security-group sg-1":   "give --region",
		"gcp --project p --network n": "--target-tag",
		"azure":                       "unknown command",
		"aws --security-group sg-1 --cluster a--b":                  "single dashes",
		"aws --security-group sg-1 --poll 0s":                       "under 100ms",
		"gcp --project p --network a/n --target-tag t --cluster eu": "not URLs",
	} {
		_, err := h.Output(lab.Build(t, "./cmd/berth-cloud"), strings.Fields(args)...)
		_, said, _ := strings.Cut(fmt.Sprint(err), "\n")
		if err := has(said, want); err != nil {
			t.Errorf("%s: %v", args, err)
		}
	}
}
