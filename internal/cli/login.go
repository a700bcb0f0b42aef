package cli

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
)

// signInPatience is how long a person has to answer the provider.
const signInPatience = 10 * time.Minute

func loginCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "login",
		Short: "Sign in through the cluster's OpenID Connect provider",
		Long: `Sign in with a browser, which $BROWSER may name. Later commands that are given
no token use the sign-in, and send it to this server only. Where nothing names a
server, they call that of the latest sign-in.

If the browser is on another host, it ends at a page that does not load. Paste
that page's address here.`,
		Example: "  berth login --server https://berth.example.com",
		Args:    cobra.NoArgs,
	}
	conn := addConnection(cmd)
	cmd.RunE = conn.withClient(func(cmd *cobra.Command, berth *client.Client, _ []string) error {
		token, err := signIn(cmd, berth)
		if err != nil {
			return err
		}
		servers, others, err := conn.signIns()
		if err != nil {
			return err
		}
		in, err := conn.NewSignIn(servers, token.Secret)
		if err != nil {
			return err
		}
		former, replaces := others.At(servers)
		in.CAFile = cmp.Or(in.CAFile, former.CAFile)
		if err := append(others.Without(servers), in).Save(); err != nil {
			return err
		}
		if replaces {
			if err := conn.endSignIn(cmd.Context(), servers, former); err != nil {
				warn(cmd, []string{fmt.Sprintf("the servers have not ended your earlier sign-in: %v", err)})
			}
		}
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "signed in as %s, with role %s, until %s\n", printable(token.Name), token.Role, api.Until(token.Expires))
		return err
	})
	return cmd
}

// signIns returns the servers that the command calls, and all of the user's sign-ins.
func (c *connection) signIns() (servers []string, all connect.SignIns, err error) {
	cfg, err := c.config()
	if err != nil {
		return nil, nil, err
	}
	all, err = connect.LoadSignIns()
	return connect.Servers(cfg), all, err
}

// signIn sends the person to the provider, and waits for the answer on loopback or standard input.
func signIn(cmd *cobra.Command, berth *client.Client) (api.Token, error) {
	ctx, cancel := context.WithTimeout(cmd.Context(), signInPatience)
	defer cancel()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return api.Token{}, fmt.Errorf("listening for the browser: %w", err)
	}
	defer func() { _ = listener.Close() }()
	attempt, err := berth.BeginSignIn(ctx, api.SignInStart{Port: listener.Addr().(*net.TCPAddr).Port})
	if err != nil {
		return api.Token{}, err
	}
	answers := make(chan url.Values, 1)
	take := func(answer url.Values) string {
		if answer.Get("state") != attempt.State {
			return "That is not the answer to this sign-in."
		}
		select {
		case answers <- answer:
		default: // the first counts
		}
		return "berth login has the provider's answer."
	}
	browser := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/plain; charset=utf-8")
		fmt.Fprintln(w, take(r.URL.Query()), "You can close this page.")
	})}
	go func() { _ = browser.Serve(listener) }() // it ends with the listener
	go readPasted(cmd.InOrStdin(), func(answer url.Values) { cmd.PrintErrln(take(answer)) })
	cmd.PrintErrf("Sign in at:\n\n  %s\n\nIf the browser ends at a page that does not load, paste that page's address here.\n", printable(attempt.URL))
	openBrowser(attempt.URL)
	select {
	case <-ctx.Done():
		return api.Token{}, fmt.Errorf("no answer came from the provider within %s", api.Duration(signInPatience))
	case answer := <-answers:
		if answer.Has("error") {
			return api.Token{}, errors.New(printable(fmt.Sprintf("the provider refused the sign-in: %s %s", answer.Get("error"), answer.Get("error_description"))))
		}
		return berth.FinishSignIn(ctx, api.SignInAnswer{Secret: attempt.Secret, State: attempt.State, Code: answer.Get("code")})
	}
}

func readPasted(in io.Reader, take func(url.Values)) {
	for lines := bufio.NewScanner(in); lines.Scan(); {
		_, query, _ := strings.Cut(strings.TrimSpace(lines.Text()), "?")
		answer, _ := url.ParseQuery(query) // what cannot be read lacks the state
		take(answer)
	}
}

// openBrowser tries its best, since the address has been printed.
func openBrowser(address string) {
	opener := "xdg-open"
	if runtime.GOOS == "darwin" {
		opener = "open"
	}
	if strings.HasPrefix(address, "https://") || strings.HasPrefix(address, "http://") {
		browser := exec.CommandContext(context.Background(), cmp.Or(os.Getenv("BROWSER"), opener), address)
		go func() { _ = browser.Run() }()
	}
}

// endSignIn has the servers end one. It is no error if they have already.
func (c *connection) endSignIn(ctx context.Context, servers []string, in connect.SignIn) error {
	cfg, err := c.config()
	if err != nil {
		return err
	}
	berth, err := client.New(client.Config{Servers: servers, Token: in.Secret, TLS: cfg.Settings().TLS, RetryFor: cfg.RetryFor})
	if err != nil {
		return err
	}
	defer berth.Close()
	if err := berth.SignOut(ctx); api.CodeOf(err) != api.CodeUnauthenticated {
		return err
	}
	return nil
}

func logoutCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "logout", Short: "End your sign-in; your grants last until their end", Example: "  berth logout", Args: cobra.NoArgs}
	conn := addConnection(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		servers, all, err := conn.signIns()
		if err != nil {
			return err
		}
		in, found := all.At(servers)
		if !found {
			return fmt.Errorf("you are not signed in at %s", strings.Join(servers, ", "))
		}
		ended := conn.endSignIn(cmd.Context(), servers, in)
		if err := all.Without(servers).Save(); err != nil {
			return err
		}
		if ended != nil {
			return fmt.Errorf("this host has forgotten the sign-in, but the servers have not ended it: %w", ended)
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), "signed out")
		return err
	}
	return cmd
}
