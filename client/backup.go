package client

import (
	"context"
	"errors"
	"fmt"
	"io"
)

// Backup writes a consistent copy of the cluster's state to w. It holds the
// mesh CA's private key, so keep it as a secret.
func (c *Client) Backup(ctx context.Context, w io.Writer) error {
	var last *failure
	for _, server := range c.current().servers.order() {
		err := c.backupFrom(ctx, server, w)
		f, retry := errors.AsType[*failure](err)
		if !retry {
			return err
		}
		c.route.Load().servers.failed(server, f)
		last = f
	}
	return giveUp(last, false)
}

func (c *Client) backupFrom(ctx context.Context, server string, w io.Writer) error {
	// A backup has one try at each server and keeps it busy, so it starts with
	// the patience of a later round.
	const round = 2
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	body, err := c.stream(ctx, leave, server, round, "/v1/backup", "application/gzip")
	if err != nil {
		return err
	}
	_, err = io.Copy(w, body)
	err = errors.Join(err, body.Close())
	if err != nil {
		return fmt.Errorf("the backup is incomplete: %w", err)
	}
	return nil
}
