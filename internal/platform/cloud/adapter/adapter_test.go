package adapter

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

const never, often = time.Hour, 20 * time.Millisecond

func TestItFollowsRangesSourcesAndGrants(t *testing.T) {
	s := newSite(t)
	s.start(never, nil)
	s.awaitRules(office)
	s.grant(time.Hour)
	s.awaitRules(office, visitor)
	for _, network := range []string{"192.0.2.0/24", "198.51.100.0/24"} {
		_, err := s.Client.PutSource(t.Context(), api.NamedSource{Name: "office", Networks: api.NewNetworkSet(netip.MustParsePrefix(network))})
		must(t, err)
		if network == "192.0.2.0/24" {
			s.AddRange(t, "tools", "7100-7199", "office")
		}
		s.awaitRules("7100-7199/tcp+udp from "+network, visitor)
	}
	must(t, s.Client.Release(t.Context(), "arena", ""))
	s.awaitRules("7100-7199/tcp+udp from 198.51.100.0/24")
	_, err := s.Client.Apply(t.Context(), api.Apply{Remove: []string{"tools"}})
	must(t, err)
	s.awaitRules()
}

func TestAServicesGrantFollowsItsClaimsBehindTheFirewall(t *testing.T) {
	s, edge := newSite(t), api.Labels{"pool": "edge"}
	label := func(node, address string) {
		_, err := s.Client.PutNode(t.Context(), api.Node{Name: node, Address: netip.MustParseAddr(address), Labels: edge})
		must(t, err)
	}
	label("n2", "10.0.0.2")
	s.start(never, edge)
	_, err := s.Client.PutGrant(t.Context(), api.Grant{Name: "fleet", Service: "arena", From: []api.Source{"203.0.113.7"}, For: api.Duration(time.Hour)})
	must(t, err)
	s.claim("second", "n2", 7105)
	s.awaitRules(office, "7105/tcp from 203.0.113.7/32 to 10.0.0.2/32")
	label("n1", "10.0.0.1")
	s.awaitRules(office, "7100,7105/tcp from 203.0.113.7/32 to 10.0.0.1/32, 10.0.0.2/32")
	label("n2", "10.0.0.9")
	s.awaitRules(office, "7100,7105/tcp from 203.0.113.7/32 to 10.0.0.1/32, 10.0.0.9/32")
}

func TestAGrantInAFamilyThatItsNodeLacksIsRefused(t *testing.T) {
	s := newSite(t)
	s.start(often, nil)
	_, err := s.Client.PutGrant(t.Context(), api.Grant{Name: "visit", Claim: "arena", From: []api.Source{"2001:db8::7"}, For: api.Duration(time.Hour)})
	must(t, err)
	s.awaitTrouble("--second-address")
	s.awaitRules(office)
}

func TestClaimsCauseNoCall(t *testing.T) {
	s := newSite(t)
	s.grant(time.Hour)
	s.start(never, nil)
	awaitWrites := func(want int) (reads int) {
		lab.Eventually(t, "the writes", func() error {
			var writes int
			if reads, writes = s.cloud.counts(); writes != want {
				return fmt.Errorf("there are %d, not %d", writes, want)
			}
			return nil
		})
		return reads
	}
	before := awaitWrites(3) // the range, the grant and the note
	for i := range 50 {
		s.claim(fmt.Sprint("c", i), "n1", api.HostPort(7101+i))
		must(t, s.Client.Release(t.Context(), fmt.Sprint("c", i), ""))
	}
	// The grant's end shows that the adapter has seen the claims. It takes a few reads itself.
	must(t, s.Client.RemoveGrant(t.Context(), "visit"))
	if reads := awaitWrites(5) - before; reads > 10 {
		t.Errorf("it has read the cloud %d times", reads)
	}
}

func TestAGrantEndsAfterARestartWithoutTheServers(t *testing.T) {
	s := newSite(t)
	s.grant(time.Hour)
	stop := s.start(never, nil)
	s.awaitRules(office, visitor)
	stop()
	s.Stop()
	// A short grant could end before the servers had gone, so the end is moved in the cloud.
	end := time.Now().Add(300 * time.Millisecond)
	s.cloud.listing.Own[1].Until = end
	s.start(never, nil)
	if s.awaitRules(office); time.Now().Before(end) {
		t.Error("the rule went before its end")
	}
}

func TestAnEmptyOrOlderServerChangesNothing(t *testing.T) {
	s := newSite(t)
	stop := s.start(often, nil)
	s.awaitRules(office)
	s.awaitPasses()
	stop() // all that it knows is in the cloud
	_, writes := s.cloud.counts()
	s.replaceServer()
	s.start(often, nil)
	s.awaitTrouble("have no ranges")
	s.AddRange(t, "tools", "7100-7199", "any")
	s.awaitTrouble("deleting the note")
	var out strings.Builder
	warned, err := New(Config{Berth: s.Client, Cloud: api.GCP, Firewall: s.cloud}).DryRun(t.Context(), &out)
	must(t, errors.Join(err, has(warned, "would not be applied"), has(out.String(), "- "+office+" (range tools)\n+ 7100-7199/tcp+udp from 0.0.0.0/0")))
	s.awaitPasses()
	if _, now := s.cloud.counts(); now != writes {
		t.Fatalf("it has written, and left %s", s.cloud.rules())
	}

	// Once the servers ask for what the cloud has, it follows them again.
	s.AddRange(t, "tools", "7100-7199", "10.1.0.0/24")
	s.awaitTrouble("")
	s.awaitPasses()
	s.AddRange(t, "tools", "7100-7199", "10.2.0.0/24")
	s.awaitRules("7100-7199/tcp+udp from 10.2.0.0/24")
	s.awaitPasses()

	// So it does once somebody has deleted the note.
	s.replaceServer()
	s.AddRange(t, "tools", "7100-7199", "10.1.0.0/24")
	s.awaitTrouble("deleting the note")
	s.cloud.with(func() { s.cloud.listing.Note = "" })
	s.awaitRules(office)
}

func TestARestartOfTheServersIsNoLoss(t *testing.T) {
	s := newSite(t)
	stop := s.start(often, nil)
	s.awaitRules(office)
	s.awaitPasses()
	stop()
	s.Stop()
	s.Server = servertest.StartWith(t, servertest.Options{Store: s.Store})
	s.grant(time.Hour)
	s.start(often, nil)
	s.awaitRules(office, visitor)
}

// views returns what a grant's status, a wait for it and explain say, once the agent has confirmed it.
func (s *site) views(bypass string) string {
	s.confirm(bypass)
	grants, err := s.Client.Grants(s.t.Context(), "")
	must(s.t, err)
	waited, err := s.Client.Wait(s.t.Context(), api.Wait{Claim: "arena", Grant: "visit"})
	must(s.t, err)
	e := s.explain("203.0.113.7")
	return fmt.Sprintf("%s %d %s | %s | %v %v | %s %v", grants[0].Status.State, len(waited.Lagging), e.Outcome, grants[0].Status.Reason, waited.Warnings(), waited.Caveats, e.Why, e.Caveats)
}

func (s *site) explain(from string) api.Explanation {
	e, err := s.Client.Explain(s.t.Context(), api.Question{Node: "n1", Port: 7100, Protocol: api.TCP, From: netip.MustParseAddr(from)})
	must(s.t, err)
	return e
}

func (s *site) awaitViews(bypass string, parts ...string) {
	s.t.Helper()
	lab.Eventually(s.t, "the grant's status", func() (err error) {
		views := s.views(bypass)
		for _, part := range parts {
			err = errors.Join(err, has(views, part))
		}
		return err
	})
}

func TestAGrantIsNotOpenUntilTheCloudListsIt(t *testing.T) {
	s := newSite(t)
	s.start(often, nil)
	s.awaitRules(office)
	s.awaitPasses()
	s.cloud.with(func() { s.cloud.hidden = new(s.cloud.listing) })
	s.grant(time.Hour)
	s.awaitRules(office, visitor)
	s.awaitViews("", "pending 1 unknown | the cloud does not have the latest change yet")
	lab.Eventually(t, "the claim, which waits for no cloud", func() error {
		s.confirm("")
		waited, err := s.Client.Wait(t.Context(), api.Wait{Claim: "arena"})
		return errors.Join(err, waited.Err())
	})
	s.cloud.with(func() { s.cloud.hidden = nil })
	s.awaitViews("", "enforced 0 gets_in", "the cloud lets it in, for grant visit")

	// Its end is not confirmed either while the cloud fails, and nor is a range's change.
	s.cloud.with(func() { s.cloud.trouble = errors.New("throttled") })
	must(t, s.Client.RemoveGrant(t.Context(), "visit"))
	s.awaitTrouble("throttled")
	for _, want := range []string{"is out of step: throttled", "<nil>"} {
		for _, w := range []api.Wait{{Node: "n1", Grant: "visit"}, {Cloud: true}} {
			lab.Eventually(t, "the wait's answer", func() error {
				s.confirm("")
				waited, err := s.Client.Wait(t.Context(), w)
				return errors.Join(err, has(waited.Err(), want))
			})
		}
		s.cloud.with(func() { s.cloud.trouble = nil })
	}
}

func TestAGrantThatTheCloudRefusesOrDeniesIsNotOpen(t *testing.T) {
	s := newSite(t)
	s.start(often, nil)
	s.awaitRules(office)
	s.cloud.with(func() { s.cloud.trouble = Refusal{errors.New("quota")} })
	s.grant(time.Hour)
	s.awaitViews("", "pending 1 unknown", "[not enforced on n1 (pending): in the cloud, grant visit is refused: quota]")
	findings, _ := doctor.Adapters(t.Context(), s.Client)
	must(t, has(findings, "grant visit is refused: quota"))
	s.cloud.with(func() {
		s.cloud.trouble, s.cloud.listing.Others = nil, []Other{{Name: "block", Flows: everybodyAt(7100), Denies: true}}
	})
	s.awaitViews("", "pending 1 unknown", "rule block, which is not Berth's, denies it first")
}

func everybodyAt(port api.HostPort) export.Flows {
	return export.Flows{Protocol: api.TCP, Ports: api.Spans{{First: port, Last: port}}, Sources: api.Networks([]api.Source{"0.0.0.0/0"})}
}

func TestBehindABypassTheStatusSaysWhatTheCloudDoes(t *testing.T) {
	const bypass = "Cilium takes the packets"
	s := newSite(t)
	s.grant(time.Hour)
	s.awaitViews(bypass, "unguarded 1 gets_in")
	s.start(often, nil)
	s.awaitViews(bypass, "enforced 0 gets_in | on node n1, Cilium takes the packets. the cloud still filters new connections from outside: it opens each whole range", "no bans, no limits")
	n, err := s.Client.Node(t.Context(), "n1")
	must(t, errors.Join(err, has(n.Status.Enforcement.Firewall, "unguarded"), has(n.Status.Enforcement.Reason, "each whole range")))
	must(t, has(s.explain("198.51.100.9").Why, "dropped by the cloud"))
	must(t, has(s.explain("10.0.0.2").Outcome, "gets_in"))

	_, err = s.Client.PutBan(t.Context(), api.Ban{Name: "ban", From: []api.Source{"203.0.113.7"}})
	must(t, err)
	s.awaitViews(bypass, "enforced 0 gets_in")

	s.cloud.with(func() { s.cloud.listing.Others = []Other{{Name: "open", Flows: everybodyAt(7100)}} })
	const wider = `rule open, which is not Berth's, lets 0.0.0.0/0 reach 7100/tcp of range "tools"`
	s.awaitViews(bypass, "unguarded 1 gets_in", "But "+wider)
	must(t, has(s.explain("198.51.100.9").Outcome, "gets_in"))
	findings, _ := doctor.Adapters(t.Context(), s.Client)
	must(t, has(findings, "cloud_rule_wider in the cloud, "+wider))
}

func TestAGrantEndsWhileTheServersAreAway(t *testing.T) {
	s := newSite(t)
	s.start(never, nil)
	// On a slow machine a grant may end before the cloud has it, so the next lasts longer.
	for lasts := time.Second; !strings.Contains(s.cloud.rules(), visitor); lasts *= 2 {
		end := time.Now().Add(lasts)
		s.grant(lasts)
		lab.Eventually(t, "the grant's rule, or its end", func() error {
			if time.Now().After(end) {
				return nil
			}
			return has(s.cloud.rules(), visitor)
		})
	}
	s.Stop()
	s.awaitRules(office)
}

func TestExplainDoesNotGuessAtRulesThatItCannotSee(t *testing.T) {
	s := newSite(t)
	s.cloud.listing.Others = []Other{{Name: "partners", Flows: export.Flows{Protocol: api.TCP, Ports: everybodyAt(7100).Ports}, Unlisted: true}}
	s.start(often, nil)
	lab.Eventually(t, "the explanation", func() error {
		s.confirm("Cilium takes the packets")
		e := s.explain("198.51.100.9")
		return errors.Join(has(e.Outcome, "gets_in"), has(e.Caveats, "lets a list of callers reach"))
	})
}

func TestLabelsThatNoNodeHasAreToldOf(t *testing.T) {
	s := newSite(t)
	warned, err := New(Config{Berth: s.Client, Cloud: api.GCP, Firewall: s.cloud, Labels: api.Labels{"pool": "typo"}}).DryRun(t.Context(), &strings.Builder{})
	must(t, errors.Join(err, has(warned, "no node has the labels pool=typo")))
}
