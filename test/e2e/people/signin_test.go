//go:build e2e

// Package people_test signs people in at an independent OpenID Connect provider.
package people_test

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/oidctest"
	"github.com/berth/berth/internal/testkit/servertest"
)

const adminSecret = "the-admin-secret"

// studio is a server whose people sign in, with the claims arena-1 and lobby-1.
type studio struct {
	*servertest.Server
	t        *testing.T
	settings api.Provider
	provider *lab.Process
}

func newStudio(t *testing.T) *studio {
	s := &studio{Server: servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret}), t: t}
	s.settings = api.Provider{
		Issuer: "http://" + lab.FreeAddress(t).String(), URL: s.URL, ClientID: oidctest.ClientID, ClientSecret: oidctest.ClientSecret,
		Groups: []api.Group{
			{Name: "arena", Role: api.RoleAccess, Ranges: []string{"tools"}, Services: []string{"arena"}},
			{Name: "lobby", Role: api.RoleAccess, Ranges: []string{"vault"}, Services: []string{"lobby"}},
			{Name: "support", Role: api.RoleReader}, {Name: "ops", Role: api.RoleAdmin},
		},
	}
	s.startProvider()
	s.apply()
	s.AddNode(t, "n1", "10.0.0.1")
	for name, first := range map[string]api.HostPort{"tools": 7100, "vault": 7200} {
		_, err := s.Client.PutRange(t.Context(), api.Range{Name: name, Ports: api.Spans{{First: first, Last: first + 99}}, Grantable: api.Duration(time.Hour)})
		must(t, err)
	}
	for _, service := range []string{"arena", "lobby"} {
		_, err := s.Client.PutClaim(t.Context(), api.Claim{Name: service + "-1", Node: "n1", Service: service, Ports: []api.Port{{Name: "debug", Range: "tools"}, {Name: "admin", Range: "vault"}}})
		must(t, err)
	}
	return s
}

func (s *studio) startProvider() {
	s.provider = lab.Start(s.t, oidctest.Command(s.t, oidctest.Options{Issuer: s.settings.Issuer, Berth: s.URL}))
	s.provider.Await("listening")
}

func (s *studio) apply() {
	_, err := s.Client.Apply(s.t.Context(), api.Apply{Settings: api.Settings{SignIn: &s.settings}})
	must(s.t, err)
}

func (s *studio) stranger(at *servertest.Server) *client.Client {
	c, err := client.New(client.Config{Servers: []string{at.URL}, RetryFor: time.Millisecond})
	must(s.t, err)
	s.t.Cleanup(c.Close)
	return c
}

func (s *studio) begin() api.SignInAttempt {
	s.t.Helper()
	attempt, err := s.stranger(s.Server).BeginSignIn(s.t.Context(), api.SignInStart{})
	must(s.t, err)
	return attempt
}

func (s *studio) answer(attempt api.SignInAttempt, login string) api.SignInAnswer {
	back := oidctest.Answer(s.t, attempt.URL, login).Query()
	return api.SignInAnswer{Secret: attempt.Secret, State: back.Get("state"), Code: back.Get("code")}
}

func (s *studio) finish(answer api.SignInAnswer) (api.Token, error) {
	return s.stranger(s.Server).FinishSignIn(s.t.Context(), answer)
}

func (s *studio) signIn(login string) *client.Client {
	s.t.Helper()
	token, err := s.finish(s.answer(s.begin(), login))
	must(s.t, err)
	return s.ClientFor(s.t, token.Secret)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want a refusal with %q", err, want)
	}
}

func grant(t *testing.T, c *client.Client, claim, port string) error {
	_, err := c.PutGrant(t.Context(), api.Grant{Name: claim + "." + port, Claim: claim, Port: port, From: []api.Source{"198.51.100.7"}, For: api.Duration(time.Hour)})
	return err
}

func TestOnlyAGoodAnswerOfTheProviderSignsAnybodyIn(t *testing.T) {
	s := newStudio(t)
	for login, want := range map[string]string{
		"wrong-issuer:ops": "issued by a different provider", "wrong-audience:ops": "expected audience", "expired:ops": "token is expired",
		"wrong-key:ops": "failed to verify", "unverified:ops": "has not verified", "dev": "in no group", "dev:sales": "in no group", "a b:ops": "has a space",
	} {
		_, err := s.finish(s.answer(s.begin(), login))
		refused(t, err, want)
	}

	attempt := s.begin()
	attempt.URL = regexp.MustCompile(`nonce=[^&]+`).ReplaceAllString(attempt.URL, "nonce=another")
	_, err := s.finish(s.answer(attempt, "dev:ops"))
	refused(t, err, "nonce of another attempt")

	theirs, mine := s.answer(s.begin(), "dev:ops"), s.begin()
	_, err = s.finish(api.SignInAnswer{Secret: mine.Secret, State: theirs.State, Code: theirs.Code})
	refused(t, err, "state of another attempt")
	_, err = s.finish(api.SignInAnswer{Secret: mine.Secret, State: mine.State, Code: theirs.Code})
	refused(t, err, "invalid_grant")
	if all, err := s.Client.SignIns(t.Context()); err != nil || len(all) > 0 {
		t.Fatalf("after the refusals the sign-ins are %v, %v", all, err)
	}

	good := s.answer(s.begin(), "dev:ops")
	_, err = s.finish(good)
	must(t, err)
	_, err = s.finish(good)
	refused(t, err, "invalid_grant")

	s.settings.Issuer += "/"
	s.apply()
	_, err = s.stranger(s.Server).BeginSignIn(t.Context(), api.SignInStart{})
	refused(t, err, "did not match")
}

func TestASignInOutlastsItsServerAndTheProvider(t *testing.T) {
	s := newStudio(t)
	other := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret, Store: s.Store})
	answer, late := s.answer(s.begin(), "dev:arena"), s.answer(s.begin(), "dev:arena")
	before := s.Position(t).Revision
	for range 50 {
		s.begin()
	}
	if after := s.Position(t).Revision; after > before+10 { // the servers write to each other now and then
		t.Errorf("50 strangers' attempts took the store from revision %d to %d", before, after)
	}
	s.Stop()
	token, err := s.stranger(other).FinishSignIn(t.Context(), answer)
	must(t, err)
	s.Server = servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret, Store: s.Store, Listen: strings.TrimPrefix(s.URL, "http://")})
	s.signIn("dev:arena")

	s.provider.Kill()
	_, err = s.finish(late)
	refused(t, err, "cannot be used now")
	must(t, grant(t, s.ClientFor(t, token.Secret), "arena-1", "debug"))

	// It comes back with another key, and the server still has the old one.
	s.startProvider()
	s.signIn("dev:arena")
}

func TestGroupsGiveNoMoreTogetherThanEachDoes(t *testing.T) {
	s := newStudio(t)
	for _, login := range []string{"dev:arena:lobby", "dev:arena:lobby:support"} {
		dev := s.signIn(login)
		must(t, grant(t, dev, "arena-1", "debug"))
		must(t, grant(t, dev, "lobby-1", "admin"))
		refused(t, grant(t, dev, "arena-1", "admin"), "limited to the ranges [tools]")
		refused(t, grant(t, dev, "lobby-1", "debug"), "limited to the ranges [vault]")
		g, err := dev.PutGrant(t.Context(), api.Grant{Name: "all", Service: "arena", From: []api.Source{"198.51.100.7"}, For: api.Duration(time.Hour)})
		if err != nil || fmt.Sprint(g.Ranges) != "[tools]" || g.Owner != "dev@example.com" {
			t.Errorf("the grant for the service is %+v, %v", g, err)
		}
	}
	reader := s.signIn("help:support")
	refused(t, grant(t, reader, "arena-1", "debug"), "has role reader")

	// A change of the mapping holds for those who have signed in.
	s.settings.Groups = s.settings.Groups[:1]
	s.apply()
	_, err := reader.Info(t.Context())
	refused(t, err, "berth login")
}

func TestSignInsEnd(t *testing.T) {
	s := newStudio(t)
	var sessions []*client.Client
	for range api.MaxSignIns + 1 {
		sessions = append(sessions, s.signIn("dev:arena"))
	}
	_, err := sessions[0].Info(t.Context())
	refused(t, err, "berth login")
	must(t, sessions[1].SignOut(t.Context()))
	refused(t, grant(t, sessions[1], "arena-1", "debug"), "berth login")
	must(t, grant(t, sessions[2], "arena-1", "debug"))
	colleague := s.signIn("colleague:lobby")
	must(t, grant(t, colleague, "lobby-1", "admin"))

	must(t, s.Client.EndSignIns(t.Context(), "dev@example.com"))
	for _, session := range sessions {
		refused(t, grant(t, session, "arena-1", "debug"), "berth login")
	}
	if left, err := colleague.Grants(t.Context(), ""); err != nil || len(left) != 1 {
		t.Errorf("the colleague's grants are %v, %v", left, err)
	}
	if left, err := s.Client.Grants(t.Context(), "arena-1"); err != nil || len(left) != 0 {
		t.Errorf("the person's grants are %v, %v", left, err)
	}

	s.settings.For = api.Duration(time.Second)
	s.apply()
	brief := s.signIn("dev:arena")
	time.Sleep(time.Second)
	_, err = brief.Info(t.Context())
	refused(t, err, "its time is over")
}

func TestBerthLoginServesLaterCommandsAtThatServerOnly(t *testing.T) {
	s, home, berth := newStudio(t), t.TempDir(), lab.Build(t, "cmd/berth")
	command := func(line string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), berth, strings.Fields(line)...)
		cmd.Env, cmd.Dir = []string{"HOME=" + home, "BROWSER=/bin/true", "BERTH_RUN_DIR=" + home}, home
		return cmd
	}
	says := func(line, want string) string {
		t.Helper()
		got, _ := command(line).CombinedOutput() // the output shows a failure
		if !regexp.MustCompile(want).Match(got) {
			t.Fatalf("berth %s does not say %s:\n%s", line, want, got)
		}
		return string(got)
	}
	for name, text := range map[string]string{
		"admin.token": adminSecret, "secret": oidctest.ClientSecret + "\n",
		"berth.yaml": fmt.Sprintf("signIn: {issuer: %q, url: %q, clientID: berth, clientSecretFile: secret, for: 1d, groups: [{name: devs, role: access}]}", s.settings.Issuer, s.URL),
	} {
		must(t, os.WriteFile(filepath.Join(home, name), []byte(text), 0o600))
	}
	admin := " --token-file admin.token --server " + s.URL
	if got := says("apply -f berth.yaml -o json"+admin, "group devs has role access"); strings.Contains(got, oidctest.ClientSecret) {
		t.Errorf("the reply has the client's secret: %s", got)
	}
	says("apply -f berth.yaml"+admin, "nothing to change")

	login := func(as string) *lab.Process {
		p := lab.Start(t, command("login --server "+s.URL))
		reply, err := http.Get(oidctest.Answer(t, p.Await(`http://\S+`)[0], as).String())
		must(t, err)
		must(t, reply.Body.Close())
		return p
	}
	login("cancel").Await("access_denied the person said no")
	if p := login("dev:devs"); p.Wait() != 0 || !strings.Contains(p.Output(), "signed in as dev@example.com, with role access") {
		t.Fatal(p.Output())
	}
	says("allow --service arena:debug --from me --for 1h", `(?s)loopback.*service arena .*127.0.0.1 .*dev@example.com`)
	if p := login("dev:devs"); p.Wait() != 0 || strings.Count(says("sign-ins"+admin, "dev@example.com +devs .* access"), "dev@") != 1 {
		t.Errorf("a second login leaves the first sign-in: %s", p.Output())
	}
	elsewhere := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret})
	says("claims --server "+elsewhere.URL, "this server needs a token")
	says("logout", "signed out")
	says("claims --server "+s.URL, "this server needs a token")
	says("sign-ins remove dev@example.com"+admin, "(?s)ended the sign-ins and grants.*not enforced on n1")
	if left, err := s.Client.Grants(t.Context(), ""); err != nil || len(left) != 0 {
		t.Errorf("the grants are %v, %v", left, err)
	}

	// A browser on another host cannot reach the command.
	pasted := command("login --server " + s.URL)
	keyboard, err := pasted.StdinPipe()
	must(t, err)
	p := lab.Start(t, pasted)
	back := oidctest.Answer(t, p.Await(`http://\S+`)[0], "dev:devs")
	fmt.Fprintln(keyboard, (&url.URL{Scheme: "http", Host: "127.0.0.1:1", Path: back.Path, RawQuery: back.RawQuery}).String())
	p.Await("signed in as dev@example.com")

	t.Log("a group that is taken out ends its sign-ins, and apply tells of the grants that stay")
	p.Wait()
	says("allow arena-1:debug --from me --for 1h", "dev@example.com")
	must(t, os.WriteFile(filepath.Join(home, "berth.yaml"), fmt.Appendf(nil, "signIn: {issuer: %q, url: %q, clientID: berth, groups: [{name: ops, role: admin}]}", s.settings.Issuer, s.URL), 0o600))
	says("apply -f berth.yaml"+admin, "(?s)sign-ins of dev@example.com stop working.*grants of dev@example.com stay.*berth sign-ins remove")
	says("sign-ins"+admin, "none of its groups is listed")
	says("claims", "^berth: your sign-in has ended.*berth login")
	says("sign-ins remove dev@example.com --wait=100ms"+admin, "not enforced on 1 of 1 nodes")
}

func TestAWatchEndsWhenItsPersonLosesTheRole(t *testing.T) {
	s := newStudio(t)
	ctx, cancel := context.WithTimeout(t.Context(), 3*api.PingInterval)
	defer cancel()
	err := s.signIn("help:support:arena").Watch(ctx, client.WatchOptions{}, func(api.Event) error {
		s.settings.Groups = s.settings.Groups[:1]
		s.apply()
		return nil
	})
	refused(t, err, "has role access")
}
