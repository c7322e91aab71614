//! Creating the table, and checking at start-up that the store can work with it.

use sqlx::{Connection, SqlStr};

use super::dialect::Dialect;
use super::driver::{Arg, statement};
use super::failure::{Fault, grant};
use super::records::SqlRecords;
use crate::store::{StoreError, StoreErrorKind};

/// No record has so short an id, so a statement that names it changes nothing.
const NO_ID: Arg = Arg::Bytes(&[0xff]);

impl<D: Dialect> SqlRecords<D> {
    pub(super) fn schema(&self) -> String {
        self.table.rename_in(D::SCHEMA)
    }

    pub(super) async fn migrate(&self) -> Result<(), StoreError> {
        let (sql, mut connection) = (&self.sql, self.pool.writer().await?);
        // Even `IF NOT EXISTS` needs the privilege to create, and waits for open transactions.
        match connection.run(&sql.read, &[NO_ID]).await {
            Err(error) if D::fault_of(&error) == Fault::MissingTable => {
                let fix = "have the table's owner apply the store's `schema()`";
                let created = self.create_table(&mut connection).await;
                created.map_err(|error| self.lacks("CREATE", fix, error))?;
            }
            Err(error) => return Err(self.lacks("SELECT", &grant(&self.table), error)),
            Ok(_) => {}
        }
        let writes: [(_, _, &[Arg]); 3] = [
            ("INSERT", &sql.insert_nothing, &[]),
            ("UPDATE", &sql.revive, &[NO_ID, NO_ID, Arg::Int(0)]),
            ("DELETE", &sql.delete, &[NO_ID]),
        ];
        for (privilege, sql, args) in writes {
            if let Err(error) = connection.run(sql, args).await
                && D::fault_of(&error) != Fault::Conflict
            {
                return Err(self.lacks(privilege, &grant(&self.table), error));
            }
        }
        connection.give_back();
        Ok(())
    }

    async fn create_table(&self, connection: &mut D::Connection) -> sqlx::Result<()> {
        let mut transaction =
            connection.begin_with(SqlStr::from_static(D::BEGIN_MIGRATION)).await?;
        D::script(&mut transaction, statement(self.schema())).await?;
        transaction.commit().await
    }

    /// The error of a statement that needs `privilege`.
    fn lacks(&self, privilege: &str, fix: &str, error: sqlx::Error) -> StoreError {
        if D::fault_of(&error) != Fault::MissingPrivilege {
            return D::failed(&self.table, error);
        }
        let (name, table) = (D::NAME, &self.table);
        let message =
            format!("the {name} user lacks the privilege {privilege} for `{table}`: {fix}");
        StoreError::with_source(StoreErrorKind::Refused, message, error)
    }
}
