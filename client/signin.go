package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/berth/berth/api"
)

// BeginSignIn starts a sign-in through the cluster's provider. It needs no token.
func (c *Client) BeginSignIn(ctx context.Context, start api.SignInStart) (api.SignInAttempt, error) {
	return call[api.SignInAttempt](ctx, c, http.MethodPost, "/v1/sign-in", start)
}

// FinishSignIn turns the provider's answer into a token for the person.
func (c *Client) FinishSignIn(ctx context.Context, answer api.SignInAnswer) (api.Token, error) {
	return call[api.Token](ctx, c, http.MethodPost, "/v1/sign-ins", answer)
}

// SignOut ends the sign-in that the client's token stands for. Its grants stay.
func (c *Client) SignOut(ctx context.Context) error {
	return c.do(ctx, request{method: http.MethodDelete, path: "/v1/sign-in"})
}

// SignIns lists who is signed in.
func (c *Client) SignIns(ctx context.Context) ([]api.SignIn, error) {
	return list[api.SignIn](ctx, c, "/v1/sign-ins", params())
}

// EndSignIns ends all of a person's sign-ins and grants.
func (c *Client) EndSignIns(ctx context.Context, person string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: "/v1/sign-ins/" + url.PathEscape(person) + "?grants=true"})
}

// RevokeTokenAndGrants is [Client.RevokeToken], and also ends the grants that the token has made.
func (c *Client) RevokeTokenAndGrants(ctx context.Context, name string) error {
	return c.remove(ctx, "token", name, "?grants=true")
}
