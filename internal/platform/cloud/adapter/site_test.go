package adapter

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/firewall/export"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// memory is a Firewall that needs no SDK.
type memory struct {
	mu            sync.Mutex
	listing       Listing
	reads, writes int
	// trouble fails the writes of rules. With hidden, they succeed but are not listed.
	trouble error
	hidden  *Listing
}

func (m *memory) with(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

func (m *memory) Read(context.Context) (l Listing, _ error) {
	m.with(func() {
		if m.reads, l = m.reads+1, m.listing; m.hidden != nil {
			l = *m.hidden
		}
	})
	return l, nil
}

func (m *memory) apply(s step) (err error) {
	m.with(func() {
		if m.writes, err = m.writes+1, m.trouble; err == nil {
			m.listing = s.appliedTo(m.listing)
		}
	})
	return err
}

func (m *memory) Put(_ context.Context, rules []export.CloudRule) error {
	return m.apply(step{put: rules})
}

func (m *memory) Remove(_ context.Context, names []string) error {
	var s step
	for _, name := range names {
		s.remove = append(s.remove, Own{CloudRule: export.CloudRule{Name: name}})
	}
	return m.apply(s)
}

func (m *memory) SetNote(_ context.Context, text string) error {
	m.with(func() { m.writes, m.listing.Note = m.writes+1, text })
	return nil
}

func (m *memory) counts() (reads, writes int) {
	m.with(func() { reads, writes = m.reads, m.writes })
	return reads, writes
}

func (m *memory) rules() string {
	var lines []string
	m.with(func() {
		for _, r := range m.listing.Own {
			lines = append(lines, r.String())
		}
	})
	slices.Sort(lines)
	return strings.Join(lines, "; ")
}

const (
	office  = "7100-7199/tcp+udp from 10.1.0.0/24"
	visitor = "7100/tcp from 203.0.113.7/32 to 10.0.0.1/32"
)

// site is a server with the range tools, a node n1 and its claim arena, and a cloud.
type site struct {
	*servertest.Server
	t     *testing.T
	cloud *memory
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func has(text any, part string) error {
	if !strings.Contains(fmt.Sprint(text), part) {
		return fmt.Errorf("%v lacks %q", text, part)
	}
	return nil
}

func newSite(t *testing.T) *site {
	t.Parallel()
	s := &site{Server: servertest.Start(t), t: t, cloud: &memory{}}
	s.AddRange(t, "tools", "7100-7199", "10.1.0.0/24")
	s.AddNode(t, "n1", "10.0.0.1")
	s.claim("arena", "n1", 7100)
	return s
}

func (s *site) claim(name, node string, port api.HostPort) {
	_, err := s.Client.PutClaim(s.t.Context(), api.Claim{Name: name, Node: node, Service: "arena", Ports: []api.Port{{Name: "debug", HostPort: port}}})
	must(s.t, err)
}

func (s *site) grant(lasts time.Duration) {
	_, err := s.Client.PutGrant(s.t.Context(), api.Grant{Name: "visit", Claim: "arena", From: []api.Source{"203.0.113.7"}, For: api.Duration(lasts)})
	must(s.t, err)
}

// start runs an adapter until stop is called. With a long poll, only events and ends can make it act.
func (s *site) start(poll time.Duration, labels api.Labels) (stop func()) {
	berth, err := client.New(client.Config{Servers: []string{s.URL}, RetryFor: -1})
	must(s.t, err)
	a := New(Config{Berth: berth, Cloud: api.GCP, Firewall: s.cloud, Name: "cloud", Title: "the cloud", NoteName: "the note", Labels: labels, Poll: poll, Log: slog.New(slog.DiscardHandler)})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := a.Run(ctx); err != nil {
			s.t.Error(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
		berth.Close()
	}
	s.t.Cleanup(stop)
	return stop
}

func (s *site) awaitRules(want ...string) {
	s.t.Helper()
	slices.Sort(want)
	lab.Eventually(s.t, "the cloud's rules", func() error {
		if got := s.cloud.rules(); got != strings.Join(want, "; ") {
			return fmt.Errorf("it has %q, not %q", got, want)
		}
		return nil
	})
}

// awaitPasses returns once the adapter, which must have a short poll, has made a whole pass and has nothing left to write.
func (s *site) awaitPasses() {
	s.t.Helper()
	before, written := s.cloud.counts()
	lab.Eventually(s.t, "some passes", func() error {
		reads, writes := s.cloud.counts()
		if writes != written {
			before, written = reads, writes
		}
		if reads < before+3 {
			return errors.New("too few")
		}
		return nil
	})
}

// awaitTrouble waits for the adapter's report to say something, or with "" nothing.
func (s *site) awaitTrouble(part string) {
	s.t.Helper()
	lab.Eventually(s.t, "the adapter's report", func() error {
		all, err := s.Client.Adapters(s.t.Context())
		if err != nil || len(all) != 1 || part == "" && all[0].Trouble() != "" {
			return fmt.Errorf("got %v, %w", all, err)
		}
		return has(all[0].Trouble(), part)
	})
}

// confirm stands in for n1's agent, which has all that is stored.
func (s *site) confirm(bypass string) {
	for range 2 { // the first may change the node's record
		at := s.Position(s.t)
		s.Heartbeat(s.t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Protocol: api.ProtocolVersion, Firewall: true, Bypass: bypass}, Position: at})
	}
}

// replaceServer starts one with no data in the place of the present one.
func (s *site) replaceServer() {
	s.Stop()
	s.Server = servertest.StartWith(s.t, servertest.Options{Listen: strings.TrimPrefix(s.URL, "http://")})
}
