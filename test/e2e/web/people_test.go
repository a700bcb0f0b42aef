//go:build e2e && linux

package web_test

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"

	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/oidctest"
)

const (
	studioURL   = "https://198.51.100.1:4780"
	providerURL = "https://198.51.100.1:8443"
	debugPort   = "198.51.100.1:7100"
)

// studio is a node with its server and a provider. The site's host is a developer's, on another network namespace.
type studio struct {
	*site
	admin           func(command string) string
	agent, provider *lab.Process
}

func newStudio(t *testing.T) studio {
	node, home, internet := lab.NewHost(t, "node"), lab.NewHost(t, "home"), lab.NewNetwork(t)
	internet.Join(node, "198.51.100.1/24")
	node.Run("ip", "address", "add", "198.51.100.2/32", "dev", "lo")
	internet.Join(home, "198.51.100.7/24")
	berth, dir := lab.Build(t, "./cmd/berth"), t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	for name, text := range map[string]string{"token": adminSecret, "secret": oidctest.ClientSecret, "berth.yaml": `
ranges:
  - {name: game, ports: 7000-7099, allow: [any]}
  - {name: tools, ports: 7100-7199, allow: [10.1.0.0/24], grantable: 4h}
signIn:
  issuer: ` + providerURL + `
  url: ` + studioURL + `
  clientID: berth
  clientSecretFile: secret
  caFile: ca.pem
  groups:
    - {name: devs, role: access, services: [arena]}
    - {name: ops, role: admin}
`} {
		must(t, os.WriteFile(in(name), []byte(text), 0o600))
	}
	node.Run(berth, "tls", "init", "--dir", dir, "--host", "198.51.100.1")
	provider := oidctest.Command(t, oidctest.Options{Issuer: providerURL, Berth: studioURL, CertFile: in("server.pem"), KeyFile: in("server-key.pem")})
	started := node.Start(provider.Path, provider.Args[1:]...)
	server := node.Start(berth, "server", "--data", in("server"), "--token-file", in("token"), "--listen", "0.0.0.0:4780", "--tls-cert", in("server.pem"), "--tls-key", in("server-key.pem"))
	server.Await("msg=ready")
	admin := func(command string) []string {
		return append(strings.Fields(command), "--server", studioURL, "--ca-file", in("ca.pem"), "--token-file", in("token"))
	}
	s := studio{site: &site{t: t, host: home, server: server}, provider: started, admin: func(command string) string { return node.Run(berth, admin(command)...) }}
	s.admin("apply -f " + in("berth.yaml"))
	s.agent = node.Start(berth, admin("agent --node edge-1 --address 198.51.100.1 --data "+in("agent"))...)
	s.agent.Await("agent ready")
	s.admin("claim arena-1 --node edge-1 --service arena --port game,range=game,protocol=udp --port debug,host=7100 --port console,host=7101 --wait")
	s.admin("claim arena-2 --node edge-1 --service arena --port debug,host=7102")
	s.admin("claim lobby-1 --node edge-1 --service lobby --port debug,host=7103")
	listener := node.Listen("tcp", debugPort)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() { _, _ = io.Copy(conn, conn) }() // it ends with the namespace
		}
	}()
	started.Await("listening")
	s.startBrowser(studioURL, chromedp.IgnoreCertErrors)
	return s
}

// signInAs uses the keyboard only.
func (s studio) signInAs(login string) {
	s.t.Helper()
	s.arrivesAt("provider")
	s.do(chromedp.KeyEvent("\r"))
	s.arrivesAt("login")
	s.do(chromedp.KeyEvent(login + "\r"))
	s.arrivesAt("Berth")
}

// arrivesAt waits, through any navigation, for a word in the title or in the name of what has the focus.
func (s studio) arrivesAt(word string) {
	s.t.Helper()
	lab.Eventually(s.t, "the browser to come to "+word, func() error {
		got, err := chromedp.Run(s.browser, chromedp.Evaluate[string](`[document.title, document.activeElement?.id, document.activeElement?.name].join(" ")`))
		if err == nil && !strings.Contains(got, word) {
			err = fmt.Errorf("it is at %q", got)
		}
		return err
	})
}

// dial returns a function that says whether a new connection still carries data, or nil if none comes about.
func (s studio) dial() (carries func() bool) {
	const silence = time.Second
	ctx, cancel := context.WithTimeout(s.t.Context(), silence)
	defer cancel()
	conn, err := s.host.Dial(ctx, "tcp", debugPort)
	if err != nil {
		return nil
	}
	s.t.Cleanup(func() { _ = conn.Close() })
	return func() bool {
		_ = conn.SetDeadline(time.Now().Add(silence))
		_, _ = conn.Write([]byte("x")) // the read tells
		_, err := conn.Read(make([]byte, 1))
		return err == nil
	}
}

func TestAPersonSignsInAndIsLetIn(t *testing.T) {
	s := newStudio(t)
	s.arrivesAt("provider")
	s.photographEveryWay("sign-in")

	t.Log("nobody gets in without a group, or with an answer that this tab did not ask for")
	s.signInAs("stranger:sales")
	s.shows("stranger@example.com is in no group")
	s.forgetCookies()
	s.do(chromedp.Navigate(studioURL + "/signed-in?code=theirs&state=theirs.0"))
	s.shows("not begun in this tab")

	t.Log("a developer sees only the ports that are theirs to open")
	s.signInAs("<b>dev</b>:devs")
	s.shows("<b>dev</b>@example.com", "sees you at 198.51.100.7")
	s.await(`"[" + [...document.querySelectorAll("#content h2, #content h3")].map((it) => it.innerText).join(", ") + "]"`, "[arena-1, debug tcp, console tcp, arena-2, debug tcp]")
	if s.dial() != nil {
		t.Fatal("the port is open before the press")
	}

	t.Log("the press lets their packets in")
	s.follow(`[aria-label="Let me in to debug of arena-1"]`)
	s.shows("Dial "+debugPort, "59 min left")
	carries := s.dial()
	if carries == nil || !carries() {
		t.Fatal("the page shows the address, and packets do not get in")
	}
	s.photographEveryWay("let-me-in")

	t.Log("the same button ends it")
	s.await("document.activeElement.innerText", "End it")
	s.do(chromedp.KeyEvent("\r"))
	s.shows("Your access to port debug of arena-1 has ended")
	if carries() || s.dial() != nil {
		t.Error("packets still get in")
	}

	t.Log("there is no address to dial until the kernel has the grant")
	s.agent.Signal(syscall.SIGSTOP)
	s.follow(`[aria-label="Let me in to debug of arena-2"]`)
	s.shows("its node has not confirmed it")
	s.await(`document.querySelectorAll(".admitted").length + " and " + document.querySelectorAll(".dial").length`, "1 and 0")
	s.agent.Signal(syscall.SIGCONT)
	s.shows("Dial 198.51.100.1:7102")

	t.Log("signing out ends the sign-in on the server")
	s.follow("#sign-out")
	lab.Eventually(t, "the sign-in to end", func() error {
		if list := s.admin("sign-ins"); strings.Contains(list, "dev") {
			return fmt.Errorf("there are:\n%s", list)
		}
		return nil
	})

	t.Log("an admin finds both in the history")
	s.forgetCookies()
	s.signInAs("admin:ops")
	s.shows("admin@example.com")
	s.open("#/history?source=198.51.100.7")
	s.shows("7100/tcp", "arena-1")
	s.await(`"named " + (document.querySelector("#content").innerText.split("<b>dev</b>@example.com").length - 1) + " times"`, "named 3 times")
	s.shows("removed")
	s.photographEveryWay("let-me-in-history")

	t.Log("the page says when a sign-in has been ended")
	s.admin("sign-ins remove admin@example.com")
	s.shows("Your sign-in has ended")
}

// forgetCookies makes the provider ask who is there.
func (s studio) forgetCookies() {
	_, err := chromedp.Call(s.browser, network.ClearBrowserCookies, cdp.Empty{})
	must(s.t, err)
}

func TestASignInSaysWhatItWaitsFor(t *testing.T) {
	s := newStudio(t)
	s.provider.Signal(syscall.SIGSTOP)
	s.arrivesAt("provider")
	s.do(chromedp.KeyEvent("\r"))
	s.shows("Waiting for 198.51.100.1:8443", "the sign-in provider "+providerURL+" did not answer")
	s.server.Await("sign-in provider")
	s.provider.Signal(syscall.SIGCONT)

	t.Log("one press is enough at another address of the server")
	s.do(chromedp.Navigate("https://198.51.100.2:4780"))
	s.signInAs("dev:devs")
	s.shows("dev@example.com")
}

func TestThePageSaysOnlyWhatHoldsOfAGrant(t *testing.T) {
	s := newStudio(t)
	s.signInAs("dev:devs")
	const open, outcome = `[aria-label="Let me in to debug of arena-1"]`, `"[" + document.querySelector("#outcome").textContent + "]"`
	s.follow(open)
	s.shows("Dial "+debugPort, "has a grant for")

	t.Log("a press counts while the one before awaits its node")
	s.agent.Signal(syscall.SIGSTOP)
	s.follow(`[data-action=end-grant] button`)
	s.follow(open)
	s.await(outcome, "The grant is made, but")
	s.agent.Signal(syscall.SIGCONT)
	s.shows("Dial " + debugPort)
	s.await(outcome, "[]")

	t.Log("a message goes when the grant that it tells of does")
	s.follow(`[data-action=end-grant] button`)
	s.shows("has ended")
	grant := func(terms string) {
		s.eval(`fetch("v1/grants/other", {method: "PUT", headers: {Authorization: "Bearer " + sessionStorage.getItem("berth-token")},
			body: JSON.stringify({claim: "arena-1", port: "debug", from: ["me"], ` + terms + `})})`)
	}
	grant(`for: "1h"`)
	s.shows("Dial " + debugPort)
	s.await(outcome, "[]")

	t.Log("a grant that only keeps connections open says so")
	grant(`for: "1s", keepOpen: "1h"`)
	s.shows("open connections only, 59 min left")
	s.open("#/history")
	s.await(row("other"), "open connections only")
	s.open("#/claims?search=7103")
	s.shows("No claim that you may see holds it")
}
