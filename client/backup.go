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
	for attempt := 1; ; attempt++ {
		server := c.current.Load()
		body, err := c.stream(ctx, c.servers[server].url, "/v1/backup")
		if f, retry := errors.AsType[*failure](err); retry {
			if c.passOver(server); attempt < len(c.servers) {
				continue
			}
			return giveUp(f, false)
		} else if err != nil {
			return err
		}
		_, err = io.Copy(w, body)
		if err = errors.Join(err, body.Close()); err != nil {
			return fmt.Errorf("the backup is incomplete: %w", err)
		}
		return nil
	}
}
