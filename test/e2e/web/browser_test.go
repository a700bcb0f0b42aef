//go:build e2e && linux

// Package web_test drives the web page in a real Chromium.
package web_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

const adminSecret = "the-admin-secret"

// site is a server and a browser, on a host that reaches nothing else.
type site struct {
	t       testing.TB
	host    *lab.Host
	server  *lab.Process
	berth   *client.Client
	browser context.Context
	// tokenFile has the admin's secret.
	tokenFile string
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (s *site) startServer(dir string, flags ...string) {
	s.server = s.host.Start(lab.Build(s.t, "./cmd/berth"), append([]string{"server", "--data", dir, "--token-file", s.tokenFile}, flags...)...)
	s.server.Await("msg=ready")
}

// restore replaces the server with one that starts from its backup.
func (s *site) restore() {
	berth, backup, dir := lab.Build(s.t, "./cmd/berth"), filepath.Join(s.t.TempDir(), "backup"), filepath.Join(s.t.TempDir(), "data")
	s.host.Run(berth, "backup", backup, "--token-file", s.tokenFile)
	s.server.Kill()
	s.host.Run(berth, "restore", backup, "--data", dir)
	s.startServer(dir)
}

func newSite(t testing.TB, serverFlags ...string) *site {
	s := &site{t: t, host: lab.NewHost(t, "web"), tokenFile: filepath.Join(t.TempDir(), "token")}
	must(t, os.WriteFile(s.tokenFile, []byte(adminSecret), 0o600))
	s.startServer(t.TempDir(), serverFlags...)
	transport := s.host.Transport()
	transport.MaxIdleConnsPerHost = 64
	var err error
	s.berth, err = client.New(client.Config{Token: adminSecret, Transport: transport})
	must(t, err)

	s.startBrowser(client.DefaultServer)
	return s
}

// startBrowser opens an address in a browser on the site's host.
func (s *site) startBrowser(address string, options ...chromedp.ExecAllocatorOption) {
	t := s.t
	nsenter := lab.Peer(t, "nsenter")
	ctx, stop := chromedp.NewExecAllocator(context.Background(), append(append(chromedp.DefaultExecAllocatorOptions[:], options...),
		chromedp.ExecPath(lab.Peer(t, "chromium")), chromedp.NoSandbox, // a namespace needs root, and root needs this
		chromedp.Flag("disable-component-update", true), chromedp.WindowSize(1200, 800),
		chromedp.ModifyCmdFunc(func(cmd *exec.Cmd) {
			cmd.Path, cmd.Args = nsenter, append([]string{nsenter, "--net=" + s.host.Path()}, cmd.Args...)
			cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		}))...)
	t.Cleanup(stop)
	s.browser, stop = chromedp.NewContext(ctx)
	t.Cleanup(stop)
	s.do(chromedp.Navigate(address))
}

func (s *site) do(steps ...chromedp.Action[chromedp.Void]) {
	s.t.Helper()
	must(s.t, chromedp.Do(s.browser, steps...))
}

func (s *site) eval(expression string) string {
	s.t.Helper()
	value, err := chromedp.Run(s.browser, chromedp.Evaluate[string]("String("+expression+")"))
	must(s.t, err)
	return value
}

// await waits until an expression's value contains the text.
func (s *site) await(expression, text string) {
	s.t.Helper()
	lab.Eventually(s.t, expression+" to have "+text, func() error {
		if got := s.eval(expression); !strings.Contains(got, text) {
			return fmt.Errorf("it is %.2000q", got)
		}
		return nil
	})
}

func (s *site) shows(texts ...string) {
	s.t.Helper()
	for _, text := range texts {
		s.await("document.body.innerText", text)
	}
}

func (s *site) open(view string) { s.eval(fmt.Sprintf("location.hash = %q", view)) }

func (s *site) signIn(secret string) {
	s.t.Helper()
	s.await("document.activeElement.id", "token")
	s.do(chromedp.KeyEvent(secret + "\r"))
}

// photograph saves the window, if $BERTH_SCREENSHOTS names a directory.
func (s *site) photograph(name string) {
	if dir := os.Getenv("BERTH_SCREENSHOTS"); dir != "" {
		png, err := chromedp.Run(s.browser, chromedp.CaptureScreenshot())
		must(s.t, err)
		must(s.t, os.WriteFile(filepath.Join(dir, name+".png"), png, 0o644))
	}
}

// photographEveryWay checks that the view fits a phone, and photographs it there and on a desk.
func (s *site) photographEveryWay(name string) {
	s.t.Helper()
	s.prefer("dark")
	s.do(chromedp.EmulateViewport(360, 740, chromedp.EmulateMobile))
	if width := s.eval("document.documentElement.scrollWidth"); width != "360" {
		s.t.Errorf("%s is %s pixels wide on a phone", name, width)
	}
	s.photograph(name + "-phone-dark")
	s.prefer("light")
	s.do(chromedp.EmulateViewport(1280, 800))
	s.photograph(name + "-light")
}
