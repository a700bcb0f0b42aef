package server_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/servertest"
)

// clientOfUser returns a client whose sockets belong to another user.
func clientOfUser(t *testing.T, s *servertest.Server, uid int, token string) *client.Client {
	if os.Geteuid() != 0 {
		t.Skip("only root can make another user's sockets")
	}
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if err := unix.Setfsuid(uid); err != nil {
			return nil, err
		}
		defer func() { _ = unix.Setfsuid(0) }()
		return (&net.Dialer{}).DialContext(ctx, network, address)
	}
	c, err := client.New(client.Config{Servers: []string{s.URL}, Token: token, Transport: &http.Transport{DialContext: dial}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return c
}

func TestWithoutATokenFileOtherUsersOnlyRead(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	s.AddRange(t, "default", "7000-7099")
	s.AddNode(t, "n1", "10.0.0.1")
	claim := api.Claim{Name: "a", Node: "n1", Ports: []api.Port{{}}}
	for _, token := range []string{"", "a-token-that-nobody-made"} {
		games := clientOfUser(t, s, 5, token)
		if ranges, err := games.Ranges(ctx); err != nil || len(ranges) != 1 {
			t.Errorf("reading gave %v, %v", ranges, err)
		}
		_, claimErr := games.PutClaim(ctx, claim)
		_, tokensErr := games.Tokens(ctx)
		_, tokenErr := games.CreateToken(ctx, api.Token{Name: "mine", Role: api.RoleAdmin})
		_, identityErr := games.IssueIdentity(ctx, api.IdentityRequest{Service: "db"})
		for what, err := range map[string]error{
			"a claim": claimErr, "removing a range": games.DeleteRange(ctx, "default"),
			"the tokens": tokensErr, "a new token": tokenErr, "a mesh identity": identityErr, "a backup": games.Backup(ctx, io.Discard),
		} {
			if api.CodeOf(err) != api.CodeForbidden || !strings.Contains(err.Error(), "uid 5") || !strings.Contains(err.Error(), "sudo") {
				t.Errorf("%s: got %v", what, err)
			}
		}
	}
	given := clientOfUser(t, s, 5, s.Token(t, api.Token{Name: "games", Role: api.RoleWorkload}))
	if c, err := given.PutClaim(ctx, claim); err != nil || c.Owner != "games" {
		t.Errorf("with a token of its own the user got %+v, %v", c, err)
	}
}
